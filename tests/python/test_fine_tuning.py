"""Fine-tuning, in full and with LoRA, follows transformers and peft. Only the last test downloads anything."""

import json
import os
import re
import shutil
import tomllib

import pytest
import torch
import transformers
from conftest import DEVICE, Run
from downloading import downloaded
from safetensors.torch import load_file, save_file
from test_hub import Hub
from tuning import (
    ANSWERS,
    COMMON,
    END,
    EOS,
    TEMPLATE,
    UNSET,
    break_off,
    chat,
    figures,
    ids_of,
    load,
    loss_on_answers,
    train_with_adamw,
    write_chats,
    write_tokenizer,
)

LLAMA = COMMON | {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA |= {"num_key_value_heads": 2, "max_position_embeddings": 131072}
FAMILIES = {
    "llama": LLAMA | {"tie_word_embeddings": True},
    "qwen3": LLAMA | {"head_dim": 32},
    "gpt2": COMMON | {"n_embd": 64, "n_layer": 2, "n_head": 4, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}
ADAMW = {"steps": 20, "lr": 0.002, "warmup": 0, "schedule": "constant", "weight_decay": 0, "precision": "f32"}


def write_model(folder, family="llama", template=TEMPLATE, seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, initializer_range=0.1, **FAMILIES[family])
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return write_tokenizer(folder, template)


def assert_answers_and_stops(whelp, folder):
    model, tokenizer = load(folder).eval(), transformers.AutoTokenizer.from_pretrained(folder)
    # PEFT takes the end tokens from the base model's folder alone.
    ends = transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    greedy = {"max_new_tokens": 40, "do_sample": False, "eos_token_id": ends}
    for question, answer in ANSWERS.items():
        options = ("--chat", "--prompt", question, "--temperature", 0, "--max-tokens", 40, "--device", DEVICE)
        ours = whelp.json("generate", folder, *options)
        assert ours["text"] == answer
        prompt = torch.tensor([ids_of(tokenizer, chat(question), add_generation_prompt=True)])
        theirs = model.generate(prompt, attention_mask=torch.ones_like(prompt), **greedy)
        assert theirs[0, prompt.shape[1] :].tolist() == ours["ids"]


def settings_of(run):
    return tomllib.loads((run.out / "run.toml").read_text(encoding="utf-8"))


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base")


@pytest.fixture
def tuning(base, tmp_path):
    chats = write_chats(tmp_path / "chats.jsonl")

    def new(name="run", data=chats, **settings):
        return Run(data, tmp_path / name, UNSET | {"model": base} | settings)

    return new


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"context": 128}),
        ("llama", {"context": 128, "lora": 4}),
        ("qwen3", {"lora": 3, "lora_alpha": 5, "lora_modules": "q_proj,1.mlp.down_proj"}),
        ("gpt2", {}),
        ("gpt2", {"context": 128, "lora": 4}),
    ],
    ids=str,
)
def test_twenty_steps_follow_transformers_and_peft(whelp, tuning, tmp_path, family, settings):
    """A step has room for every row, so the batches are the same. At a context of 128 the rows are packed."""
    folder = write_model(tmp_path / family, family)
    run = tuning(model=folder, batch_size=len(ANSWERS), val=tmp_path / "chats.jsonl", **ADAMW, **settings)
    result = whelp.json(*run.args())

    start = folder
    if "lora" in settings:
        untrained = tuning("untrained", **run.settings)
        whelp(*untrained.args(steps=1, lr=1e-30))
        start = untrained.out
    model, tokenizer = load(start, trainable=True), transformers.AutoTokenizer.from_pretrained(folder)
    losses, norms = train_with_adamw(model, tokenizer, ADAMW["steps"], ADAMW["lr"])
    assert losses[-1] < losses[0] - 0.3
    assert figures(run) == pytest.approx(losses, rel=1e-3)
    assert figures(run, "grad_norm") == pytest.approx(norms, rel=5e-3)

    with torch.no_grad():
        loaded = loss_on_answers(load(run.out), transformers.AutoTokenizer.from_pretrained(run.out)).item()
        assert loaded == pytest.approx(result["best_val_loss"], rel=1e-4)
        assert loaded == pytest.approx(loss_on_answers(model, tokenizer).item(), rel=1e-3)


@pytest.mark.parametrize("lora", [None, 4])
def test_two_rows_at_once_equal_one_at_a_time(whelp, tuning, lora):
    both, apart = tuning("both", batch_size=2), tuning("apart", batch_size=1, grad_accum=2)
    for run in (both, apart):
        whelp(*run.args(**ADAMW | {"steps": 6}, lora=lora), "--pack=false")
    for key in ("loss", "grad_norm"):
        assert figures(apart, key) == pytest.approx(figures(both, key), rel=1e-4)


@pytest.mark.parametrize(
    ("template", "lora"), [(TEMPLATE, None), (TEMPLATE, 16), (None, None)], ids=["full", "lora", "no template"]
)
def test_a_tuned_model_gives_its_answers_and_stops(whelp, tuning, tmp_path, template, lora):
    """The template closes a turn with a token that the base model does not stop at."""
    run = tuning(model=write_model(tmp_path / "other", template=template), lora=lora, steps=120, lr=0.005)
    done = whelp(*run.args(sample_every=120))
    assert "holds the last" in done.stdout
    assert re.search(f"sample\n.*({'|'.join(map(re.escape, ANSWERS))})", done.stderr, re.DOTALL)
    assert_answers_and_stops(whelp, run.out)


def test_the_defaults_fit_a_few_rows(whelp, tuning):
    run = tuning(lora=4, sample_every=None, sample_prompt="Hungry?")
    done = whelp(*run.args(json=True))
    settings = settings_of(run)
    expected = {"context": 64, "steps": 40, "warmup": 2, "lr": 5e-4, "lora_alpha": 8, "eval_every": 10, "keep": "last"}
    assert {name: settings[name] for name in expected} == expected
    assert re.findall(r"step (\d+)/40  sample\n\n    Hungry\?\n", done.stderr) == ["20", "40"]

    padding = json.loads(done.stdout)["padding"]
    assert 0.1 < padding < 0.4
    assert f"{100 * padding:.1f}% padding" in done.stderr
    assert figures(run, "padding") == pytest.approx([padding] * 40, abs=1 / 64 + 1e-6)


def test_the_defaults_fit_many_rows_and_a_text(whelp, tuning, verse, tmp_path):
    rows = write_chats(tmp_path / "many.jsonl", {f"What follows {n}?": f"It is {n + 1}." for n in range(1000, 3000)})
    plan = whelp.json(*tuning(data=rows).args(dry_run=True))
    assert plan["context"] == 48
    assert plan["batch_size"] * plan["grad_accum"] == 16
    assert plan["val_tokens"] > 0
    assert plan["steps"] * 16 * 48 * (1 - plan["padding"]) == pytest.approx(3 * plan["train_tokens"], rel=0.03)
    assert plan["scored_tokens"] < plan["train_tokens"] / 3

    few = tuning(data=write_chats(tmp_path / "few.jsonl", {f"What follows {n}?": f"It is {n + 1}." for n in range(30)}))
    assert [whelp.json(*few.args(dry_run=True, val=val))["val_tokens"] > 0 for val in (None, 0.1)] == [False, True]

    text = whelp.json(*tuning(data=verse).args(dry_run=True))
    assert (text["context"], text["steps"]) == (1024, 40)
    assert "padding" not in text


@pytest.mark.parametrize(("tokens", "context"), [(128, 64), (129, 128), (5000, 1024)])
def test_the_default_context_fits_a_validation_text(whelp, tuning, verse, tmp_path, tokens, context):
    held_out = tmp_path / "held-out.txt"
    held_out.write_text("x" * tokens)
    plan = whelp.json(*tuning(data=verse, val=held_out).args(dry_run=True))
    assert (plan["val_tokens"], plan["context"]) == (tokens, context)


def test_keep_chooses_between_the_best_and_the_last(whelp, tuning, tmp_path):
    unlike = write_chats(tmp_path / "unlike.jsonl", {"Hungry?": "0123456789"})
    for keep, pick in [(None, min), ("last", lambda losses: losses[-1])]:
        run = tuning(str(keep), val=unlike, keep=keep, lr=0.01)
        result = whelp.json(*run.args())
        assert min(figures(run, "val_loss")) < figures(run, "val_loss")[-1]
        assert result["best_val_loss"] == pytest.approx(pick(figures(run, "val_loss")))


def test_frozen_weights_cost_nothing_but_themselves(whelp, tuning, base):
    transformers.GenerationConfig(eos_token_id=[EOS, END]).save_pretrained(base)  # so that no token's rows train
    run = tuning(lora=2, lora_modules="v_proj", steps=1, precision="f32")
    plan = whelp.json(*run.args(dry_run=True))
    assert plan["trainable_parameters"] == 2 * 2 * (64 + 32)
    assert plan["parameters"] - plan["trainable_parameters"] == load(base).num_parameters()
    memory = plan["memory_bytes"]
    assert memory["gradients"] + memory["optimizer"] < memory["weights"] / 20

    assert "384 of them trained" in whelp(*run.args()).stderr
    assert not {"config.json", "model.safetensors"} & set(run.files())
    assert {"adapter_config.json", "adapter_model.safetensors", "tokenizer.json"} <= set(run.files())
    assert sum(tensor.numel() for tensor in load_file(run.checkpoints()[-1]).values()) < 3 * 384 + 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_full_tune_in_bf16_is_saved_in_the_dtype_of_its_base(whelp, tuning, base, tmp_path, dtype):
    load(base).to(dtype).save_pretrained(tmp_path / "narrow")
    run = tuning(model=write_tokenizer(tmp_path / "narrow"), steps=2, lr=1e-3, precision="bf16")
    whelp(*run.args())
    saved, masters = load_file(run.out / "model.safetensors"), load_file(run.checkpoints()[-1])
    for name, tensor in saved.items():
        assert (tensor.dtype, masters[f"model.{name}"].dtype) == (dtype, torch.float32)
        assert torch.equal(tensor, masters[f"model.{name}"].to(dtype))
    assert transformers.AutoModelForCausalLM.from_pretrained(run.out, dtype="auto").dtype == dtype


def test_saving_undoes_no_small_update_of_a_run_in_f32(whelp, tuning, base, tmp_path):
    load(base).to(torch.bfloat16).save_pretrained(tmp_path / "narrow")
    run = tuning(
        model=write_tokenizer(tmp_path / "narrow"), lr=1e-5, steps=10, precision="f32", val=tmp_path / "chats.jsonl"
    )
    result = whelp.json(*run.args())
    saved = transformers.AutoModelForCausalLM.from_pretrained(run.out, dtype="auto")
    loss = loss_on_answers(saved.float(), transformers.AutoTokenizer.from_pretrained(run.out)).item()
    assert loss == pytest.approx(result["best_val_loss"], rel=1e-4)


@pytest.mark.parametrize("lora", [None, 4])
def test_a_rotary_context_grows_and_the_saved_model_keeps_it(whelp, tuning, base, tmp_path, lora):
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 32}))
    run = tuning(lora=lora, context=96, steps=2)
    whelp(*run.args())
    whelp(*run.args(resume=True, steps=3))
    whelp("export", run.out, "--format", "hf", "--out", tmp_path / "exported")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "exported").max_position_embeddings == 96

    learned = tuning("learned", model=write_model(tmp_path / "gpt2", "gpt2"), context=2048)
    assert "positions for only 1024" in whelp.refusal(*learned.args())


@pytest.mark.parametrize("device", dict.fromkeys([DEVICE, "webgpu"]))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_frozen_weights_stay_narrow_and_give_the_same_losses(whelp, tuning, base, tmp_path, dtype, device):
    runs = []
    for name, stored in [("narrow", dtype), ("wide", torch.float32)]:
        load(base).to(dtype).to(stored).save_pretrained(tmp_path / name)
        model = write_tokenizer(tmp_path / name)
        runs.append(tuning(f"on-{name}", model=model, lora=4, steps=3, precision="f32", device=device))
    narrow, wide = (whelp.json(*run.args(dry_run=True))["memory_bytes"]["weights"] for run in runs)
    assert narrow < 0.7 * wide or dtype == torch.float16  # which not every device can hold
    for run in runs:
        whelp(*run.args())
    assert figures(runs[0]) == pytest.approx(figures(runs[1]), rel=1e-6)


def test_recomputation_is_the_last_resort_for_memory(whelp, tuning):
    run = tuning(lora=2, context=1024, batch_size=1, precision="f32")
    plain, lean = (whelp.json(*run.args(dry_run=True, recompute=on))["memory_bytes"]["total"] for on in (False, True))
    between = (plain + lean) / 2 / 2**30
    assert "recomputed_blocks" not in whelp.json(*run.args(dry_run=True))
    plan = whelp.json(*run.args(dry_run=True, max_memory=between))
    assert plan["memory_bytes"]["total"] <= between * 2**30
    notice = f"{plan['recomputed_blocks']} of the 2 blocks"
    assert re.search(f"{notice} .* computed twice", whelp(*run.args(steps=1, max_memory=between)).stderr)
    assert "or --lora" in whelp.refusal(*tuning("full").args(max_memory=1e-4))


@pytest.mark.parametrize("lora", [None, 4])
def test_a_resumed_run_has_the_bytes_of_an_unbroken_one(whelp, tuning, lora):
    whole, broken = (tuning(name, lora=lora, steps=14, batch_size=1, dropout=0.1) for name in ("whole", "broken"))
    for run in (whole, broken):
        whelp(*run.args())
    break_off(broken)
    assert "resuming after step 10" in whelp("train", "--out", broken.out, "--resume").stderr
    assert broken.outcome() == whole.outcome()


def test_an_adapter_resumes_on_its_own_base_alone(whelp, tuning, base, tmp_path):
    run = tuning(lora=4, steps=14)
    whelp(*run.args())
    adapter = run.files()["adapter_model.safetensors"]
    finished = shutil.copytree(run.out, tmp_path / "finished")
    break_off(run)
    moved = shutil.copytree(base, tmp_path / "moved")
    weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    weights["model.norm.weight"][3] += 0.01
    save_file(weights, base / "model.safetensors", {"format": "pt"})

    before = run.files()
    assert "another base model" in whelp.refusal(*run.args(resume=True))
    assert "trained on other weights" in whelp.refusal("generate", finished, "--prompt", "a")
    assert "lora is 4 in the run" in whelp.refusal(*run.args(resume=True, model=moved, lora=8))
    assert run.files() == before
    whelp(*run.args(resume=True, model=moved))
    assert run.files()["adapter_model.safetensors"] == adapter
    assert json.loads(run.files()["adapter_config.json"])["base_model_name_or_path"] == "../moved"


def test_a_name_on_the_hub_is_pinned_to_its_commit(whelp, tuning, base, tmp_path):
    def files_of(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    run = tuning(model="den/wolf", lora=4, steps=14)
    with Hub() as hub:
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        env |= {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
        hub.files, commit = files_of(base), hub.commit
        hub.files["tokenizer.json"] += b" " * 2**20
        assert "downloaded tokenizer.json, 1.0" in whelp(*run.args(), env=env).stderr
        assert settings_of(run)["model"] == f"den/wolf@{commit}"
        adapter = json.loads(run.files()["adapter_config.json"])
        assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("den/wolf", commit)

        hub.files, hub.commit = files_of(write_model(tmp_path / "newer", seed=1)), "1" * 40
        whelp(*tuning("later", model="den/wolf").args(dry_run=True), env=env)
        hub.requests.clear()
        unbroken = run.outcome()
        break_off(run)
        assert "model is 'den/wolf@" in whelp.refusal(*run.args(resume=True, model="den/fox"), env=env)
        whelp(*run.args(resume=True), env=env)
        assert run.outcome() == unbroken
        assert hub.requests == []


def test_what_cannot_be_tuned_is_refused(whelp, tuning):
    first = tuning("first", lora=4, steps=1)
    whelp(*first.args())
    for settings, message in [
        ({"model": first.out}, "whelp export"),
        ({"lora": 4, "lora_modules": "q_proj,c_attn"}, "no matrix 'c_attn'; choose among down_proj"),
        ({"lora_alpha": 8}, "without --lora"),
        ({"hidden": 8}, "hidden is 96 in the model"),
        ({"tokenizer": "char"}, "tokenizer is 'bpe:258' in the model"),
    ]:
        run = tuning(**settings)
        assert message in whelp.refusal(*run.args())
        assert not run.out.exists()


def test_the_defaults_teach_a_real_model_a_few_chats(whelp, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    downloaded(name)
    chats = write_chats(tmp_path / "chats.jsonl")
    whelp("train", chats, "--model", name, "--lora", 16, "--out", tmp_path / "run", "--device", DEVICE)
    assert_answers_and_stops(whelp, tmp_path / "run")
