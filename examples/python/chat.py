"""Teaches a tiny model three answers from chats, and streams them back."""

import whelp

ANSWERS = {
    "Who runs at night?": "The wolf runs at night.",
    "Who sleeps all day?": "The whelp sleeps all day.",
    "What shines on the river?": "The moon shines on the river.",
}

chats = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in ANSWERS.items()
]

# To fine-tune a real model, give model="HuggingFaceTB/SmolLM2-135M-Instruct" and lora=16 in place of these settings.
whelp.train(
    chats * 20,
    out="answers",
    resume=True,
    model="llama-tiny",
    tokenizer="bpe:320",
    layers=1,
    heads=2,
    width=32,
    context=64,
    batch_size=4,
    steps=200,
    lr=0.01,
    warmup=10,
    sample_every=0,
)

with whelp.load("answers") as model:
    for question in ANSWERS:
        print(question, end=" ")
        for piece in model.generate([{"role": "user", "content": question}], temperature=0, max_tokens=40, stream=True):
            print(piece, end="", flush=True)
        print()
