"""A base model learns the tokens of a chat template that its pretraining never had, and so learns to stop."""

import json

import pytest
import torch
import transformers
from conftest import Run
from launching import assert_same_to_rounding
from safetensors.torch import load_file
from test_fine_tuning import FAMILIES, assert_answers_and_stops
from tuning import END, EOS, UNSET, break_off, load, write_chats, write_tokenizer

ROWS = ".token_adapter.trainable_tokens_delta"


def write_base(folder, family="llama", flaw="twin", ends=(EOS, END)):
    """The rows from END on are alike, as those of reserved tokens are, or END's alone has another flaw."""
    torch.manual_seed(0)
    settings = FAMILIES[family] | {"initializer_range": 0.1, "eos_token_id": list(ends)}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    embedding, head = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
    if flaw == "twin":
        head[END:] = head[END] + 1e-4 * torch.randn_like(head[END:])
        head[END + 1] = head[END] * 1.001
        head[END + 2] = head[END] * 0.999
    elif flaw == "zero":
        embedding[END] = 0
    elif flaw == "mean":
        head[END] = head.mean(dim=0)
    model.save_pretrained(folder)
    return write_tokenizer(folder)


@pytest.fixture
def tuning(tmp_path):
    chats = write_chats(tmp_path / "chats.jsonl")
    return lambda base, name="run", **settings: Run(chats, tmp_path / name, UNSET | {"model": base} | settings)


def trained_tokens(run):
    return json.loads((run.out / "adapter_config.json").read_text()).get("trainable_token_indices")


@pytest.mark.parametrize(
    ("family", "tables"),
    [("llama", ["model.embed_tokens"]), ("qwen3", ["model.embed_tokens", "lm_head"])],
    ids=["tied", "untied"],
)
def test_an_adapter_learns_to_stop_in_whelp_in_peft_and_merged(whelp, tuning, tmp_path, family, tables):
    run = tuning(write_base(tmp_path / "base", family), lora=16, steps=120, lr=0.005)
    assert "never learned '<|end|>'" in whelp(*run.args(sample_every=120)).stderr
    assert trained_tokens(run) == {table: [END] for table in tables}
    assert_answers_and_stops(whelp, run.out)

    whelp("export", run.out, "--format", "hf", "--out", tmp_path / "merged")
    merged = load(run.out).merge_and_unload()
    for name, weight in load_file(tmp_path / "merged" / "model.safetensors").items():
        torch.testing.assert_close(weight, merged.get_parameter(name))
    for folder in (run.out, tmp_path / "merged"):
        whelp("export", folder, "--format", "gguf", "--out", folder.with_suffix(".gguf"))
    assert (tmp_path / "run.gguf").read_bytes() == (tmp_path / "merged.gguf").read_bytes()


@pytest.mark.parametrize(
    ("base", "is_trained"),
    [
        ({"flaw": None}, False),
        ({"flaw": None, "ends": [EOS]}, True),
        ({"flaw": "zero", "family": "qwen3"}, True),
        ({"flaw": "mean", "family": "gpt2"}, True),
    ],
    ids=str,
)
def test_only_a_token_that_was_never_learned_trains(whelp, tuning, tmp_path, base, is_trained):
    run = tuning(write_base(tmp_path / "base", **base), lora=2, steps=1)
    whelp(*run.args())
    assert (trained_tokens(run) is not None) == is_trained
    assert any(name.endswith(ROWS) for name in load_file(run.out / "adapter_model.safetensors")) == is_trained


@pytest.mark.parametrize("lora", [None, 2])
def test_a_gentle_run_moves_that_token_faster_and_resumes(whelp, tuning, tmp_path, lora):
    base = write_base(tmp_path / "base")
    whole, broken = (tuning(base, name, lora=lora, steps=14, lr=1e-5, precision="f32") for name in ("whole", "broken"))
    for run in (whole, broken):
        whelp(*run.args())
    break_off(broken)
    assert "resuming after step 10" in whelp("train", "--out", broken.out, "--resume").stderr
    assert broken.outcome() == whole.outcome()

    before, after = (load(folder).get_input_embeddings().weight for folder in (base, whole.out))
    moved = (after - before).abs().amax(dim=1)
    assert moved[END] > 10 * moved[torch.arange(len(moved)) != END].max()


def test_ranks_train_those_rows_as_one_process_does(whelp, tuning, tmp_path):
    base = write_base(tmp_path / "base", "qwen3")
    alone, together = (tuning(base, name, lora=2, steps=4, precision="f32") for name in ("alone", "together"))
    whelp(*alone.args())
    whelp(*together.args(devices=2))
    assert trained_tokens(together)
    assert_same_to_rounding(together, alone)
