"""The forms in which transformers and peft save a model, and its special tokens. Nothing is downloaded."""

import json

import peft
import pytest
import torch
from families import (
    BOS,
    DEVICES,
    END,
    EOS,
    F32,
    LLAMA3,
    assert_close,
    assert_same_logits,
    edit,
    generate,
    greedy,
    load,
    logits_of,
    new_model,
    probe,
    randomized,
    save_tokenizer,
    some_ids,
    with_gradients,
)
from safetensors.torch import save_file


@pytest.mark.parametrize("device", DEVICES)
def test_scaled_positions_match_far_past_the_original_context(whelp, tmp_path, device):
    assert_same_logits(whelp, tmp_path / "model", new_model("llama3", tmp_path / "model"), some_ids(1, 1500), device)


@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        ("llama", {"rope_theta": 500.0, "rope_scaling": None}),
        ("llama", {"rope_theta": 500, "rope_scaling": {"rope_type": "default"}}),
        ("llama", {"rope_parameters": {"rope_theta": 500.0, "rope_type": "default"}}),
        ("llama3", {"rope_theta": 50000.0, "rope_scaling": LLAMA3}),
        ("llama3", {"rope_parameters": LLAMA3 | {"rope_theta": 50000.0}}),
    ],
)
def test_rope_settings_are_read_in_either_form(whelp, tmp_path, kind, rope):
    model = new_model(kind, tmp_path)
    edit(tmp_path / "config.json", **dict.fromkeys(["rope_theta", "rope_scaling", "rope_parameters"], ...) | rope)
    assert_same_logits(whelp, tmp_path, model, some_ids(1, 700))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2-untied"])
def test_shards_of_any_float_type(whelp, tmp_path, kind, dtype):
    model = new_model(kind, tmp_path, dtype, max_shard_size="20KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert_same_logits(whelp, tmp_path, model)


@pytest.mark.parametrize("names", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_tied_weights_stay_tied_however_they_are_saved(whelp, tmp_path, names):
    model = new_model("llama", tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in model.model.state_dict().items()}
    table = tensors.pop("embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": table.clone() for name in names}, tmp_path / "weights")
    (tmp_path / "weights").replace(tmp_path / "model" / "model.safetensors")
    assert_close(probe(whelp, tmp_path / "model", some_ids()), with_gradients(model, some_ids()))


def test_export_replaces_only_a_model_and_only_when_forced(whelp, tmp_path):
    model = new_model("llama", tmp_path / "model")
    new_model("gpt2", tmp_path / "old", max_shard_size="20KB")
    (tmp_path / "old" / "notes.txt").write_text("mine")
    (tmp_path / "old" / "chat_template.jinja").write_text("stale")
    export = ("export", tmp_path / "model", "--format", "hf", "--out")
    assert "--force" in whelp.refusal(*export, tmp_path / "old")
    assert "being exported" in whelp.refusal(*export, tmp_path / "model", "--force")
    assert "not a folder" in whelp.refusal(*export, tmp_path / "old" / "notes.txt", "--force")
    whelp(*export, tmp_path / "old", "--force")
    assert_same_logits(whelp, tmp_path / "old", model)
    assert (tmp_path / "old" / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "old" / "chat_template.jinja").exists()
    (tmp_path / "old" / "run.toml").touch()
    assert "holds a run" in whelp.refusal(*export, tmp_path / "old", "--force")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "layers_to_transform": [1]}),
        ("qwen3", {"target_modules": r".*\.0\.(mlp\.up|self_attn\.[ko])_proj"}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_an_adapter_gives_the_results_of_peft_and_merges(whelp, tmp_path, kind, settings):
    config = peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **settings)
    model = randomized(peft.get_peft_model(new_model(kind, tmp_path / "base"), config))
    model.save_pretrained(tmp_path / "adapter")
    expected = with_gradients(model, some_ids())
    assert_close(probe(whelp, tmp_path / "adapter", some_ids()), expected)

    whelp("export", tmp_path / "adapter", "--format", "hf", "--out", tmp_path / "merged")
    assert_close({"logits": logits_of(load(tmp_path / "merged"), some_ids())}, {"logits": expected["logits"]})
    texts = [generate(whelp, tmp_path / name, "Once") for name in ("adapter", "merged", "base")]
    assert texts[0]["ids"] == texts[1]["ids"] != texts[2]["ids"]


def test_special_tokens_in_a_prompt(whelp, tmp_path):
    model, tokenizer = new_model("llama3", tmp_path), save_tokenizer(tmp_path)
    assert generate(whelp, tmp_path, "<s>Once")["ids"] == greedy(model, tokenizer.encode("Once").ids).tolist()
    tokenizer.encode_special_tokens = True
    expected = greedy(model, tokenizer.encode("Once </s>").ids).tolist()
    assert generate(whelp, tmp_path, "Once </s>", "--split-special-tokens")["ids"] == expected

    def text(part):
        return tokenizer.encode(part, add_special_tokens=False).ids

    chat = [BOS, *text("system: Be <s>."), END, *text("user: Say <|end|>"), END, *text("assistant: ")]
    answer = generate(whelp, tmp_path, "Say <|end|>", "--chat", "--system", "Be <s>.")
    assert answer["ids"] == greedy(model, chat, (EOS, END)).tolist()


def test_generation_stops_at_any_end_id_and_does_not_print_it(whelp, tmp_path):
    model, tokenizer = new_model("qwen2", tmp_path), save_tokenizer(tmp_path)
    free = greedy(model, tokenizer.encode("Once").ids).tolist()
    edit(tmp_path / "generation_config.json", eos_token_id=[EOS, free[5]])
    result = generate(whelp, tmp_path, "Once")
    assert result["ids"] == free[: free.index(free[5]) + 1]
    assert result["text"] == tokenizer.decode(result["ids"][:-1], skip_special_tokens=False)


def test_ids_beyond_the_tokenizer_are_never_drawn(whelp, tmp_path):
    new_model("llama", tmp_path)
    edit(tmp_path / "tokenizer_config.json", eos_token=...)
    for name in ("config.json", "generation_config.json"):
        edit(tmp_path / name, eos_token_id=None)
    ids = whelp.json("generate", tmp_path, "--max-tokens", 600, "--temperature", 100, *F32)["ids"]
    assert len(ids) == 600
    assert 250 < max(ids) <= END


def test_eval_caps_its_window_and_says_so(whelp, tmp_path):
    model, tokenizer = new_model("llama", tmp_path), save_tokenizer(tmp_path)
    text = "a long text, " * 170
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False).ids])
    windows = [ids[:, :2049], ids[:, 2048:]]
    total = sum(torch.nn.functional.cross_entropy(logits_of(model, w), w[0, 1:], reduction="sum") for w in windows)
    done = whelp("eval", tmp_path, "-", "--json", *F32, input=text)
    assert "windows of 2048" in done.stderr
    assert json.loads(done.stdout)["loss"] == pytest.approx(total.item() / (ids.shape[1] - 1), abs=1e-4)
