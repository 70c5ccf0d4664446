"""What the configs of Phi-3, Mistral, SmolLM3 and Granite, and RoPE's scalings, may say beyond families.py."""

import json

import pytest
import torch
import tuning
from conftest import Run
from families import (
    F32,
    LONGROPE,
    YARN,
    assert_same_logits,
    edit,
    generate,
    load,
    logits_of,
    new_model,
    save_tokenizer,
    some_ids,
)

ORIGINAL = 64


@pytest.fixture
def phi(tmp_path):
    """With LongRoPE in the form of the published checkpoints."""
    folder = tmp_path / "phi"
    new_model("phi4-mini", folder)
    rope = {"rope_parameters": ..., "rope_scaling": LONGROPE, "rope_theta": 10000.0, "partial_rotary_factor": 0.75}
    code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    edit(folder / "config.json", **rope, original_max_position_embeddings=ORIGINAL, auto_map=code)
    return folder


def test_longrope_gives_the_uncached_logits_up_to_the_original_context(whelp, phi):
    model, tokenizer = load(phi), save_tokenizer(phi)
    assert_same_logits(whelp, phi, model, some_ids(2, ORIGINAL))
    for prompt in ("a" * 20, "wolf " * 10):
        ids = tokenizer.encode(prompt).ids
        sampled = generate(whelp, phi, prompt)["ids"]
        logits = model(torch.tensor([ids + sampled]), use_cache=False).logits[0, len(ids) - 1 : -1]
        assert sampled == logits[:, : tokenizer.get_vocab_size()].argmax(-1).tolist()


def test_longrope_says_its_limit_and_refuses_a_longer_context(whelp, phi, tmp_path):
    assert f"context is {ORIGINAL} tokens here, not 131072" in whelp("generate", phi, "--max-tokens", 1, *F32).stderr
    chats = tuning.write_chats(tmp_path / "chats.jsonl")
    run = Run(chats, tmp_path / "run", tuning.UNSET | {"model": phi, "steps": 1})
    assert "original_max_position_embeddings" in whelp.refusal(*run.args(context=2 * ORIGINAL))
    assert f"the model's {ORIGINAL}" in whelp.refusal("eval", phi, chats, "--context", ORIGINAL + 1)


def test_a_tuned_model_keeps_its_long_factors_and_its_long_context(whelp, phi, tmp_path):
    run = Run(tuning.write_chats(tmp_path / "chats.jsonl"), tmp_path / "run", tuning.UNSET | {"model": phi})
    whelp(*run.args(steps=1, lr=1e-30, precision="f32"))
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (phi, run.out))
    for key in ("rope_scaling", "max_position_embeddings", "original_max_position_embeddings"):
        assert after[key] == before[key]
    ids = some_ids(1, 2 * ORIGINAL)
    torch.testing.assert_close(logits_of(load(run.out), ids), logits_of(load(phi), ids))


def test_yarn_holds_past_the_original_context(whelp, tmp_path):
    model = new_model("qwen3-yarn", tmp_path)
    assert_same_logits(whelp, tmp_path, model, some_ids(1, 3 * YARN["original_max_position_embeddings"]))


def test_a_mistral_with_layer_types_is_a_ministral(whelp, tmp_path):
    new_model("ministral", tmp_path / "model")
    edit(tmp_path / "model" / "config.json", model_type="mistral")
    whelp("export", tmp_path / "model", "--format", "hf", "--out", tmp_path / "copy")
    assert_same_logits(whelp, tmp_path / "model", load(tmp_path / "model"))
    assert_same_logits(whelp, tmp_path / "model", load(tmp_path / "copy"))


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_parameters": LONGROPE}, "longrope"),
        ("llama", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("llama", {"rope_parameters": YARN | {"factor": 0.5}}, "factor"),
        ("mistral", {"sliding_window": "wide"}, "sliding_window"),
        ("phi3", {"resid_pdrop": 0.1}, "resid_pdrop"),
        ("phi3", {"rope_parameters": LONGROPE}, "long_factor"),
        ("phi3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "linear"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.4}}, "partial_rotary_factor"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 4}, "use_sliding_window"),
    ],
)
def test_what_whelp_would_compute_otherwise_is_refused_by_name(whelp, tmp_path, kind, changes, cause):
    new_model(kind, tmp_path)
    edit(tmp_path / "config.json", **changes)
    assert cause in whelp.refusal("generate", tmp_path)
