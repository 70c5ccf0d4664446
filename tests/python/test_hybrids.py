"""Qwen3.5 and LFM2 beyond families.py: their configs, their first weights, and states that cannot be wound back."""

import json

import pytest
import torch
import whelp as package
from conftest import DEVICE
from families import BOS, F32, FAMILIES, assert_same_logits, edit, load, new_model, save_tokenizer, some_ids
from safetensors.torch import load_file
from serving import error_of, serve
from transformers import AutoModelForCausalLM
from whelp import nn

HYBRIDS = ["lfm2", "qwen3_5_text"]
# As Qwen3.5's does, it starts an answer with an empty thought, and leaves that out of the history.
FORGETFUL = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: <t></t>{% endif %}"
)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_a_server_that_reuses_states_gives_a_fresh_ones_log_probabilities(tmp_path, kind):
    model = new_model(kind, tmp_path)
    prompt = some_ids(1, 39)[0].tolist()
    with serve(tmp_path, *F32, "--context", 128, "--batch-size", 1) as server:
        for ids, cached in [(prompt, 0), (prompt, 24), ([*prompt[:-2], BOS, BOS], 24), ([*prompt[:9], BOS], 0)]:
            body = {"prompt": ids, "max_tokens": 1, "temperature": 0, "logprobs": 3}
            reply = json.loads(server.ask("/v1/completions", body).text)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)[:259].topk(3).values.tolist()
            likeliest = list(reply["choices"][0]["logprobs"]["top_logprobs"][0].values())
            assert likeliest[:3] == pytest.approx(expected, abs=1e-4)
        assert server.ask("/inspect/layer", {"text": "wolf", "layer": 1, "head": 0}).status == 200
        refusal = error_of(server.ask("/inspect/layer", {"text": "wolf", "layer": 0, "head": 0}), 400)
        assert refusal["message"].endswith("these have: 1")
        described = json.loads(server.ask("/inspect/model").text)
        assert (described["layers"], described["attention_layers"]) == (model.config.num_hidden_layers, [1])


def test_a_chat_goes_on_from_a_snapshot_when_the_template_rewrites_its_history(whelp, tmp_path):
    new_model("qwen3_5_text", tmp_path)
    edit(tmp_path / "tokenizer_config.json", chat_template=FORGETFUL)
    questions = "How far is it to the river?\nAnd how far is it back again?\nWhy is that so far?\n"
    done = whelp("chat", tmp_path, "--max-tokens", 6, "--temperature", 0, "--json", *F32, input=questions)
    turns = [json.loads(line) for line in done.stdout.splitlines()]
    assert [turn["reused_tokens"] for turn in turns] == [0, *(turn["prompt_tokens"] - 16 for turn in turns[:2])]


def test_lfm2_in_the_form_of_its_published_configs(whelp, tmp_path):
    model = new_model("lfm2", tmp_path / "model")
    older = {"intermediate_size": ..., "layer_types": ..., "rope_parameters": ..., "tie_word_embeddings": ...}
    edit(tmp_path / "model" / "config.json", **older, block_ff_dim=40, rope_theta=1e6, tie_embedding=True)
    assert_same_logits(whelp, tmp_path / "model", model)
    whelp("export", tmp_path / "model", "--format", "hf", "--out", tmp_path / "copy")
    assert_same_logits(whelp, tmp_path / "model", load(tmp_path / "copy"))


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("lfm2", {"conv_L_cache": 7}, "conv_L_cache"),
        ("lfm2", {"block_multiple_of": 0}, "block_multiple_of"),
        ("lfm2", {"layer_types": ["conv", "conv", "sliding_attention"]}, "sliding_attention"),
        ("lfm2", {"model_type": "lfm2_moe"}, "lfm2_moe"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"linear_key_head_dim": 256}, "linear_key_head_dim"),
        ("qwen3_5_text", {"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ("qwen3_5_text", {"model_type": "qwen3_5_moe_text"}, "qwen3_5_moe_text"),
    ],
)
def test_what_whelp_would_compute_otherwise_is_refused_by_name(whelp, tmp_path, kind, changes, cause):
    new_model(kind, tmp_path)
    edit(tmp_path / "config.json", **changes)
    assert cause in whelp.refusal("generate", tmp_path)


@pytest.mark.parametrize(
    ("kind", "layer_type"),
    [("lfm2", "conv"), ("qwen3_5_text", "linear_attention"), *((kind, "full_attention") for kind in HYBRIDS)],
)
def test_a_gguf_of_one_kind_of_layer_is_refused_since_llama_cpp_aborts(whelp, tmp_path, kind, layer_type):
    config = FAMILIES[kind].config(num_hidden_layers=2, layer_types=[layer_type] * 2)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    assert "only one kind" in whelp.refusal("export", tmp_path, "--format", "gguf", "--out", tmp_path / "model.gguf")


def test_from_scratch_heads_begin_with_long_memories_that_weight_decay_spares(whelp, new_run):
    """The decay would halve every weight in one step, and the gradients move none."""
    run = new_run(architecture="qwen3_5_text", layers=2, heads=16, width=64, steps=1, warmup=0, precision="f32")
    whelp(*run.args(lr=1e-6, weight_decay=5e5, schedule="constant"))
    weights = load_file(run.out / "model.safetensors")
    log_rate, step_bias = (weights[f"model.layers.0.linear_attn.{name}"] for name in ("A_log", "dt_bias"))
    assert 1.4 < log_rate.mean() < 2.5
    assert -5.7 < step_bias.mean() < -3.5


class Recurrent(nn.Definition):
    def logits(self, root, sizes):
        words = nn.table(root / "words", sizes.vocabulary, sizes.width, std=0.5)
        x = nn.token_embedding(words)
        for _ in range(2):  # with the same weights, but a state each
            qkv = nn.causal_convolution(root / "conv", nn.linear(root / "qkv", x, 48, std=0.3), taps=3, silu=True)
            a, b = nn.split(nn.linear(root / "ab", x, 8, std=0.3), [4, 4])
            mixed = nn.gated_delta_rule(root / "delta", qkv, a, b, key_heads=2, key_size=4)
            x = x + nn.gated_rms_norm(root / "norm", mixed, x, heads=4)
        return nn.output_head(x, words)


def test_a_defined_model_of_states_alone_decodes_as_it_trains(verse, tmp_path):
    on_device = {"device": DEVICE, "precision": "f32"}
    sizes = {"width": 32, "context": 128, "batch_size": 2, "steps": 2, "sample_every": 0, "progress": False}
    package.train(verse, definition=Recurrent(), out=tmp_path / "run", **sizes | on_device)
    with package.load(tmp_path / "run", definition=Recurrent, **on_device) as model:
        ids = model.tokenizer.encode(verse.read_text()[:100])
        from_states = torch.tensor(model.logits(ids)).log_softmax(-1)[range(99), ids[1:]]
        assert from_states.tolist() == pytest.approx(model.logprobs(ids).tolist(), abs=1e-4)
