"""What the configs of Phi-3, Mistral, SmolLM3 and Granite, and RoPE's scalings, may say beyond families.py."""

import pytest
from families import (
    LONGROPE,
    YARN,
    assert_same_logits,
    edit,
    load,
    new_model,
    some_ids,
)


def test_ministral_3_takes_the_published_scaling_when_its_config_has_none(whelp, tmp_path):
    new_model("ministral3", tmp_path)
    edit(tmp_path / "config.json", rope_parameters=..., sliding_window=6)
    assert_same_logits(whelp, tmp_path, load(tmp_path))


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
        ("ministral3", {"rope_parameters": YARN}, "llama_4_scaling_beta"),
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
