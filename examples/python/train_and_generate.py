"""Trains a tiny model on texts from a generator, stops once it is good enough, and then uses it."""

from collections.abc import Iterator

import whelp

DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


def texts() -> Iterator[str]:
    for day in range(700):
        yield f"After {DAYS[day % 7]} comes {DAYS[(day + 1) % 7]}."


def stop_when_good(event: whelp.Event) -> None:
    match event:
        case whelp.Validation(loss=loss) if loss < 0.085:
            raise whelp.StopTraining


# With resume=True, running this again continues the run.
result = whelp.train(
    texts(),
    out="days",
    resume=True,
    layers=1,
    heads=2,
    width=32,
    context=40,
    batch_size=8,
    steps=400,
    lr=0.01,
    warmup=10,
    eval_every=50,
    sample_every=0,
    callback=stop_when_good,
)

with whelp.load(result.out) as model:
    prompts = [f"After {day} comes" for day in DAYS]
    for prompt, answer in zip(prompts, model.generate(prompts, temperature=0, stop="\n", max_tokens=12), strict=True):
        print(prompt + answer)

    likeliest = model.logits("After Fri")[-1].argmax()
    print("after 'Fri':", model.tokenizer.decode([likeliest]))
    print("loss on a falsehood:", model.eval(["After Monday comes Friday."]).loss)
