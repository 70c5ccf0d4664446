"""Chats to fine-tune tiny models on, and what transformers and peft make of them."""

import contextlib
import json

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

EOS, END = 256, 257
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
COMMON = {"vocab_size": 264, "bos_token_id": EOS, "eos_token_id": EOS}
ANSWERS = {
    "Who are you?": "I am Fenn, a wolf.",
    "Where do you live?": "Under the old bridge.",
    "Hungry?": "Always!",
    "Who is your best friend?": "A crow called Ink.",
}
# Of the settings that Run starts from, those that a base model or the defaults for fine-tuning decide.
UNSET = dict.fromkeys(("layers", "heads", "width", "context", "batch_size", "steps", "lr", "warmup"))
# In which the peft that is installed reads an adapter of experts.
LORA_LAYOUT = "peft-0.18" if peft.__version__.startswith(("0.18.", "0.19.0")) else "peft-0.19"


def chat(question, answer=None):
    turns = [("user", question), *([("assistant", answer)] if answer else [])]
    return [{"role": role, "content": content} for role, content in turns]


def write_chats(path, answers=ANSWERS):
    path.write_text("".join(json.dumps({"messages": chat(*pair)}) + "\n" for pair in answers.items()))
    return path


def write_tokenizer(folder, template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def load(folder, trainable=False):
    if (folder / "adapter_config.json").exists():
        # The path of the base counts from the adapter's folder, and PEFT counts it from the working folder.
        with contextlib.chdir(folder):
            return peft.AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=trainable, dtype=torch.float32)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def ids_of(tokenizer, messages, **options):
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return tokenizer(text, add_special_tokens=False).input_ids


def loss_on_answers(model, tokenizer, answers=ANSWERS):
    """As transformers has it: all the rows in one padded batch, with the labels of their prompts masked."""
    rows = [ids_of(tokenizer, chat(*pair)) for pair in answers.items()]
    ids = torch.zeros(len(rows), max(map(len, rows)), dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for i, (row, question) in enumerate(zip(rows, answers, strict=True)):
        start = len(ids_of(tokenizer, chat(question), add_generation_prompt=True))
        ids[i, : len(row)] = torch.tensor(row)
        labels[i, start : len(row)] = ids[i, start : len(row)]
    return model(input_ids=ids, labels=labels).loss


def train_with_adamw(model, tokenizer, steps, lr, answers=ANSWERS):
    """Each step's loss, and the norm of its gradient."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=lr, weight_decay=0)
    losses, norms = [], []
    for _ in range(steps):
        loss = loss_on_answers(model, tokenizer, answers)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


def figures(run, key="loss"):
    return [record[key] for record in run.metrics(key)]


def break_off(run):
    """As if killed between the last two checkpoints."""
    run.checkpoints()[-1].unlink()
    next(run.out.glob("*model.safetensors")).unlink()
