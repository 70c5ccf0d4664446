"""Tiny random models that transformers and peft write are the same models in whelp. Nothing is downloaded."""

import json
import os
import subprocess

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

DEVICE = os.environ.get("WHELP_TEST_DEVICE", "cpu")
DEVICES = [DEVICE] if DEVICE.startswith("cuda") else list(dict.fromkeys(["reference", "cpu", "webgpu", DEVICE]))
F32 = ("--device", DEVICE, "--precision", "f32")

SPECIAL = ["<s>", "</s>", "<|end|>"]
BOS, EOS, END = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# The vocabulary is larger than the tokenizer's, as Qwen's is.
COMMON = {"vocab_size": 270, "bos_token_id": BOS, "eos_token_id": EOS}
SIZES = COMMON | {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 131072}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 512}
GPT2 = COMMON | {"n_embd": 32, "n_layer": 2, "n_head": 4, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
CONFIGS = {
    "llama": ("llama", SIZES | {"tie_word_embeddings": True, "rope_theta": 500.0}),
    "llama-biased": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama3": ("llama", SIZES | {"rope_theta": 50000.0, "rope_scaling": LLAMA3}),
    "qwen2": ("qwen2", SIZES),
    "qwen3": ("qwen3", SIZES | {"head_dim": 16, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", GPT2),
    "gpt2-untied": ("gpt2", GPT2 | {"tie_word_embeddings": False}),
}


def save_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return tokenizer


def randomized(model):
    """With every bias and norm away from its start, and attention sharp enough that positions matter."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def new_model(kind, folder, dtype=torch.float32, **saving):
    torch.manual_seed(0)
    family, settings = CONFIGS[kind]
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings)))
    randomized(transformers.AutoModelForCausalLM.from_config(config)).to(dtype).save_pretrained(folder, **saving)
    save_tokenizer(folder)
    return load(folder)


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not any(report.values()), report
    return model.eval()


def edit(path, **changes):
    """A setting of `...` is removed."""
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not ...}))


def some_ids(sequences=2, length=19):
    return torch.randint(259, (sequences, length + 1), generator=torch.Generator().manual_seed(1))


@pytest.fixture
def probe(whelp, tmp_path):
    """What tests/probe/main.cpp writes for one batch."""

    def run(folder, ids, device=DEVICE, *mode):
        save_file({"ids": ids[None].int()}, tmp_path / "ids")
        command = [whelp.program.with_name("whelp_probe"), folder, tmp_path / "ids", tmp_path / "results", device]
        subprocess.run([*command, *mode], check=True, timeout=600)
        results = {name: tensor.clone() for name, tensor in load_file(tmp_path / "results").items()}
        results["logits"] = results["logits"][:, : COMMON["vocab_size"]]
        return {name: tensor for name, tensor in results.items() if not name.startswith("weight.")}

    return run


def logits_of(model, ids):
    return model(ids[:, :-1]).logits.flatten(0, 1)


def with_gradients(model, ids):
    logits = logits_of(model, ids)
    torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten()).backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    plain = {name.removeprefix("base_model.model.").replace(".default", ""): grad for name, grad in trained.items()}
    return {"logits": logits} | {f"gradient.{name}": grad for name, grad in plain.items()}


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    errors = {name: ((actual[name] - tensor).norm() / tensor.norm()).item() for name, tensor in expected.items()}
    print(f"relative error: {errors['logits']:.1e} in logits, at most {max(errors.values()):.1e} in any tensor")
    assert {name: error for name, error in errors.items() if not error <= 1e-4} == {}


@pytest.fixture
def same_logits(probe):
    def check(folder, model, ids=None, device=DEVICE):
        ids = some_ids() if ids is None else ids
        assert_close(probe(folder, ids, device, "logits"), {"logits": logits_of(model, ids)})

    return check


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["llama", "llama-biased", "llama3", "qwen2", "qwen3"])
def test_logits_and_gradients_match(probe, tmp_path, kind, device):
    model = new_model(kind, tmp_path / "model")
    assert_close(probe(tmp_path / "model", some_ids(), device), with_gradients(model, some_ids()))


@pytest.mark.parametrize("device", DEVICES)
def test_scaled_positions_match_far_past_the_original_context(same_logits, tmp_path, device):
    same_logits(tmp_path / "model", new_model("llama3", tmp_path / "model"), some_ids(1, 1500), device)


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
def test_rope_settings_are_read_in_either_form(same_logits, tmp_path, kind, rope):
    model = new_model(kind, tmp_path)
    edit(tmp_path / "config.json", **dict.fromkeys(["rope_theta", "rope_scaling", "rope_parameters"], ...) | rope)
    same_logits(tmp_path, model, some_ids(1, 700))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2-untied"])
def test_shards_of_any_float_type(same_logits, tmp_path, kind, dtype):
    model = new_model(kind, tmp_path, dtype, max_shard_size="20KB")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    same_logits(tmp_path, model)


@pytest.mark.parametrize("names", [["embed_tokens"], ["lm_head"], ["embed_tokens", "lm_head"]])
def test_tied_weights_stay_tied_however_they_are_saved(probe, tmp_path, names):
    model = new_model("llama", tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in model.model.state_dict().items()}
    table = tensors.pop("embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": table.clone() for name in names}, tmp_path / "weights")
    (tmp_path / "weights").replace(tmp_path / "model" / "model.safetensors")
    assert_close(probe(tmp_path / "model", some_ids()), with_gradients(model, some_ids()))


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_exported_folder_is_the_same_model_in_transformers(whelp, tmp_path, kind):
    model = new_model(kind, tmp_path / "model", torch.bfloat16)
    result = whelp.json("export", tmp_path / "model", "--format", "hf", "--out", tmp_path / "new" / "copy")
    assert result["bytes"] == sum(path.stat().st_size for path in (tmp_path / "new" / "copy").iterdir())
    copy = load(tmp_path / "new" / "copy")
    assert torch.equal(logits_of(copy, some_ids()), logits_of(model, some_ids()))
    assert (copy.generation_config.bos_token_id, copy.generation_config.eos_token_id) == (BOS, EOS)


def test_export_replaces_only_a_model_and_only_when_forced(whelp, same_logits, tmp_path):
    model = new_model("llama", tmp_path / "model")
    new_model("gpt2", tmp_path / "old", max_shard_size="20KB")
    (tmp_path / "old" / "notes.txt").write_text("mine")
    (tmp_path / "old" / "chat_template.jinja").write_text("stale")
    export = ("export", tmp_path / "model", "--format", "hf", "--out")
    assert "--force" in whelp.refusal(*export, tmp_path / "old")
    assert "being exported" in whelp.refusal(*export, tmp_path / "model", "--force")
    assert "not a folder" in whelp.refusal(*export, tmp_path / "old" / "notes.txt", "--force")
    whelp(*export, tmp_path / "old", "--force")
    same_logits(tmp_path / "old", model)
    assert (tmp_path / "old" / "notes.txt").read_text() == "mine"
    assert not (tmp_path / "old" / "chat_template.jinja").exists()
    (tmp_path / "old" / "run.toml").touch()
    assert "holds a run" in whelp.refusal(*export, tmp_path / "old", "--force")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("qwen2", {"target_modules": ["q_proj", "v_proj"], "use_rslora": True, "layers_to_transform": [1]}),
        ("qwen3", {"target_modules": r".*\.0\.(mlp\.up|self_attn\.[ko])_proj"}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    ],
)
def test_an_adapter_gives_the_results_of_peft_and_merges(whelp, probe, tmp_path, kind, settings):
    config = peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **settings)
    model = randomized(peft.get_peft_model(new_model(kind, tmp_path / "base"), config))
    model.save_pretrained(tmp_path / "adapter")
    expected = with_gradients(model, some_ids())
    assert_close(probe(tmp_path / "adapter", some_ids()), expected)

    whelp("export", tmp_path / "adapter", "--format", "hf", "--out", tmp_path / "merged")
    assert_close({"logits": logits_of(load(tmp_path / "merged"), some_ids())}, {"logits": expected["logits"]})
    texts = [generate(whelp, tmp_path / name, "Once") for name in ("adapter", "merged", "base")]
    assert texts[0]["ids"] == texts[1]["ids"] != texts[2]["ids"]


def generate(whelp, folder, prompt, *flags):
    return whelp.json("generate", folder, "--prompt", prompt, "--max-tokens", 12, "--temperature", 0, *flags, *F32)


def greedy(model, ids, ends=(EOS,)):
    unknown = list(range(END + 1, COMMON["vocab_size"]))
    options = {"do_sample": False, "eos_token_id": list(ends), "pad_token_id": EOS, "suppress_tokens": unknown}
    ids = torch.tensor([ids])
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, **options)[0, ids.shape[1] :]


@pytest.mark.parametrize("kind", ["llama3", "qwen2", "qwen3"])
def test_greedy_tokens_are_the_same_in_a_small_cache_and_a_larger(whelp, tmp_path, kind):
    model, tokenizer = new_model(kind, tmp_path), save_tokenizer(tmp_path)
    for prompt in ["", "Once </s> upon", "a long prompt, " * 68]:
        assert generate(whelp, tmp_path, prompt)["ids"] == greedy(model, tokenizer.encode(prompt).ids).tolist()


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
