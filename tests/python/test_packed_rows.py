"""On every back end, rows that are packed into sequences train as they do alone, and as in transformers with peft.

The models are tiny, but have the heads of real ones, and sizes that the fused kernels take. Their files are in bf16.
"""

import random
import shutil

import pytest
import torch
import transformers
from conftest import DEVICE, Run
from safetensors.torch import load_file
from tuning import (
    COMMON,
    END,
    EOS,
    UNSET,
    break_off,
    figures,
    load,
    loss_on_answers,
    train_with_adamw,
    write_chats,
    write_tokenizer,
)

SIZES = COMMON | {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "eos_token_id": [EOS, END]}
MODELS = {
    "qwen3": SIZES | {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True},
    "llama": SIZES | {"head_dim": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False},
}
JOBS = [("qwen3", 16), ("qwen3", None), ("llama", 8), ("llama", None)]

if DEVICE.startswith("cuda"):
    # Elsewhere, a hybrid's kernels are the same at the sizes of test_family_tuning.py.
    MODELS["qwen3_5_text"] = MODELS["qwen3"] | {"head_dim": 256, "full_attention_interval": 2}
    MODELS["qwen3_5_text"] |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
    MODELS["lfm2"] = MODELS["llama"] | {"full_attn_idxs": [1], "block_auto_adjust_ff_dim": False}
    JOBS += [("qwen3_5_text", 16), ("qwen3_5_text", None), ("lfm2", 16)]
    PATHS = [(DEVICE, precision, portable) for portable in (False, True) for precision in ("f32", "bf16")]
else:
    PATHS = [(device, "f32", False) for device in dict.fromkeys(["reference", "cpu", "webgpu", DEVICE])]
    PATHS += [("cpu", "bf16", False)]
# Relative: of a loss, and of all of one tensor's gradient. bf16 rounds each activation by up to 0.4%.
TOLERANCE = {"f32": {"loss": 1e-4, "gradient": 1e-4}, "bf16": {"loss": 5e-3, "gradient": 5e-2}}

# With the template's 19 tokens they fill two sequences but for some padding, and begin and end within tiles.
ROW_LENGTHS = [(31, 150), (9, 17), (40, 72), (5, 45), (12, 1)]
LAYOUT = {"context": 256, "batch_size": 2, "val": 0, "warmup": 0, "schedule": "constant", "weight_decay": 0}
MOMENTUM = 0.5
TWO_STEPS = {"optimizer": "sgd", "momentum": MOMENTUM, "lr": 0.1, "clip": 0, "steps": 2, "save_every": 1}
TWENTY_STEPS = {"lr": 0.0003, "steps": 20, "eval_every": 20}


def random_answers():
    draw = random.Random(0)
    return dict(["".join(draw.choices("etaoin shrdlu", k=length)) for length in row] for row in ROW_LENGTHS)


ANSWERS = random_answers()


def write_model(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.08, **MODELS[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            start = parameter.mean().item()  # 0 where the gain is 1 + the weight
            torch.nn.init.uniform_(parameter, start - 0.5, start + 0.5)
        if "dt_bias" in name:
            torch.nn.init.uniform_(parameter, -6, -2)  # from transformers' 1, no state outlasts a few tokens
    model.to(torch.bfloat16).save_pretrained(folder)
    return write_tokenizer(folder)


class Job:
    """A model to tune, in full or with LoRA."""

    def __init__(self, whelp, folder, family, lora):
        self.chats = write_chats(folder / "chats.jsonl", ANSWERS)
        self.start = write_model(folder / "base", family)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.start)
        self.settings = UNSET | LAYOUT | {"model": self.start, "lora": lora}
        self.courses = {}
        if lora:
            untrained = Run(self.chats, folder / "untrained", self.settings | {"device": "cpu"})
            whelp(*untrained.args(steps=1, lr=1e-30))
            self.start = untrained.out

    def twenty_steps(self, precision):
        """At the same precision: Adam moves all weights equally far, so their rounding to bf16 does not average out."""
        if precision not in self.courses:
            model, steps, lr = load(self.start, trainable=True), TWENTY_STEPS["steps"], TWENTY_STEPS["lr"]
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16", cache_enabled=False):
                self.courses[precision] = train_with_adamw(model, self.tokenizer, steps, lr, ANSWERS)
        return self.courses[precision]

    def loss_and_gradients(self, weights):
        model = load(self.start, trainable=True)
        trained = {
            name.removeprefix("base_model.model.").replace(".default", ""): parameter
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        assert trained.keys() == weights.keys()
        for name, parameter in trained.items():
            parameter.data = weights[name]
        loss = loss_on_answers(model, self.tokenizer, ANSWERS)
        loss.backward()
        return loss.item(), {name: parameter.grad for name, parameter in trained.items()}


@pytest.fixture(scope="module", params=JOBS, ids=lambda job: f"{job[0]}-{'lora' if job[1] else 'full'}")
def job(request, whelp, tmp_path_factory):
    return Job(whelp, tmp_path_factory.mktemp("job"), *request.param)


@pytest.fixture(params=PATHS, ids=lambda path: f"{path[0]}-{path[1]}{'-portable' * path[2]}")
def new_run(request, job, tmp_path):
    path = dict(zip(("device", "precision", "portable"), request.param, strict=True))
    return lambda name, **settings: Run(job.chats, tmp_path / name, job.settings | path | settings)


def stored(checkpoint, prefix):
    tensors = load_file(checkpoint).items()
    return {name.removeprefix(prefix): tensor.clone() for name, tensor in tensors if name.startswith(prefix)}


def second_step(run):
    """Its loss, and its gradients by way of SGD's momentum. In the first step, half of an adapter has none."""
    before, after = (stored(checkpoint, "sgd.m.") for checkpoint in run.checkpoints())
    return figures(run)[1], {name: after[name] - MOMENTUM * before[name] for name in after}


def assert_same_step(actual, expected, tolerance):
    assert actual[0] == pytest.approx(expected[0], rel=tolerance["loss"])
    assert actual[1].keys() == expected[1].keys()
    errors = {name: ((actual[1][name] - tensor).norm() / tensor.norm()).item() for name, tensor in expected[1].items()}
    print(f"relative error: at most {max(errors.values()):.1e} in any gradient")
    assert {name: error for name, error in errors.items() if not error <= tolerance["gradient"]} == {}


def test_the_loss_and_gradients_are_those_of_the_rows_alone_and_of_peft(whelp, job, new_run):
    packed = new_run("packed", **TWO_STEPS, deterministic=False)
    alone = new_run("alone", **TWO_STEPS, deterministic=False, batch_size=1, grad_accum=len(ANSWERS))
    whelp(*packed.args())
    whelp(*alone.args(), "--pack=false")
    assert max(figures(packed, "padding")) < 0.1

    tolerance = TOLERANCE[packed.settings["precision"]]
    assert_same_step(second_step(packed), job.loss_and_gradients(stored(packed.checkpoints()[0], "model.")), tolerance)
    assert_same_step(second_step(packed), second_step(alone), tolerance)


def test_twenty_steps_follow_peft(whelp, job, new_run):
    run = new_run("run", **TWENTY_STEPS, deterministic=False)
    whelp(*run.args())
    losses, norms = job.twenty_steps(run.settings["precision"])
    assert losses[-1] < losses[0] - 1
    is_exact = run.settings["precision"] == "f32"
    assert figures(run) == pytest.approx(losses, rel=1e-3 if is_exact else 5e-3)
    assert figures(run, "grad_norm") == pytest.approx(norms, rel=5e-3 if is_exact else 3e-2)


@pytest.mark.parametrize("is_cramped", [False, True], ids=["roomy", "cramped"])
def test_a_resumed_run_has_the_same_bytes(whelp, new_run, is_cramped):
    settings = {"steps": 4, "save_every": 2, "deterministic": True}
    if is_cramped:
        settings |= {"batch_size": 1, "grad_accum": 2}
        plan = new_run("plan", **settings, dry_run=True)
        sizes = [whelp.json(*plan.args(recompute=on))["memory_bytes"]["total"] for on in (False, True)]
        settings["max_memory"] = (sizes[0] + 7 * sizes[1]) / 8 / 2**30
    whole, broken = new_run("whole", **settings), new_run("broken", **settings)
    assert ("computed twice" in whelp(*whole.args()).stderr) == is_cramped

    shutil.copytree(whole.out, broken.out)
    break_off(broken)
    assert "resuming after step 2" in whelp("train", "--out", broken.out, "--resume").stderr
    assert broken.outcome() == whole.outcome()
