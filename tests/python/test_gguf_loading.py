"""A GGUF file is a model: whelp's own, llama-quantize's, and one with the keys of llama.cpp's converter."""

import json

import gguf
import numpy as np
import pytest
import torch
from families import (
    BOS,
    F32,
    FAMILIES,
    LONGROPE,
    assert_close,
    assert_same_logits,
    generate,
    load,
    logits_of,
    new_model,
    probe,
    save_tokenizer,
    some_ids,
    with_layer_scalars,
)
from test_gguf import STRANGE, TEXT, llama_cpp, save_random, text_of
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM


@torch.no_grad()
def as_gguf(whelp, model, folder):
    """Rounds the model as the file will."""
    for weight in model.parameters():
        weight.copy_(weight.half())
    model.save_pretrained(folder)
    whelp("export", folder, "--format", "gguf", "--out", folder / "model é.gguf")
    return folder / "model é.gguf"


def tensors_in(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def edited(path, keys=(), tensors=()):
    """A copy of a file of floats. In a key, {} is the architecture. A value of `...` is removed."""
    fields = gguf.GGUFReader(path).fields
    values = {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
    architecture = values["general.architecture"]
    values |= {key.format(architecture): value for key, value in dict(keys).items()}
    writer = gguf.GGUFWriter(path.with_name("edited.gguf"), values.pop("general.architecture"))
    for key, value in values.items():
        if value is not ... and value != []:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind)
    for name, data in (tensors_in(path) | dict(tensors)).items():
        if data is not ...:
            writer.add_tensor(name, np.asarray(data, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_name("edited.gguf")


def ids_of(whelp, model, text, folder):
    (folder / "text.txt").write_bytes(text.encode())
    return whelp.json("tokenize", model, folder / "text.txt")["ids"]


@pytest.mark.parametrize("kind", [kind for kind, family in FAMILIES.items() if family.gguf])
def test_from_a_folder_to_gguf_and_back(whelp, tmp_path, kind):
    model = save_random(kind, tmp_path)
    path, back = as_gguf(whelp, model, tmp_path), tmp_path / "back"
    assert_same_logits(whelp, path, model)
    whelp("export", path, "--format", "hf", "--out", back)
    again = load(back)
    assert_close({"logits": logits_of(again, some_ids())}, {"logits": logits_of(model, some_ids())})
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=1e-6)

    text = TEXT + STRANGE
    ids = ids_of(whelp, path, text, tmp_path)
    assert [Tokenizer.from_file(str(each / "tokenizer.json")).encode(text).ids for each in (tmp_path, back)] == [
        ids
    ] * 2
    assert (back / "chat_template.jinja").read_text() == (tmp_path / "chat_template.jinja").read_text()


WIDE = {"hidden_size": 256, "max_position_embeddings": 256}
DENSE = WIDE | {"intermediate_size": 256}
SIX_HEADS = DENSE | {"hidden_size": 768, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
PHI_FACTORS = {"short_factor": [1 + pair / 8 for pair in range(24)], "long_factor": [8.0] * 24}
# Between them, these mixes have every type of blocks but TQ2_0, which would leave nothing of random weights.
QUANTIZED = {
    "gemma3_text": ("Q4_K_M", DENSE),
    "gemma4_text": ("Q5_K_M", DENSE | {"hidden_size_per_layer_input": 32}),
    "gpt2": ("Q4_K_M", WIDE),
    "granite": ("Q4_1", DENSE | {"embedding_multiplier": 0.5, "attention_multiplier": 0.1}),
    "lfm2": ("IQ4_XS", DENSE),
    "llama3": ("Q4_K_M", SIX_HEADS),
    "ministral3": ("Q2_K", DENSE),
    "olmo2": ("Q5_1", DENSE),
    "phi4-mini": ("Q3_K_M", DENSE | {"rope_scaling": LONGROPE | PHI_FACTORS, "original_max_position_embeddings": 256}),
    "qwen2": ("Q4_0", DENSE),
    "qwen3": ("IQ4_NL", SIX_HEADS),
    # Its heads of values are reordered within out_proj's blocks.
    "qwen3_5_text": ("Q4_K_M", DENSE | {"linear_num_value_heads": 16}),
    "qwen3_moe": ("Q4_K_M", DENSE | {"moe_intermediate_size": 32}),
    "smollm3": ("Q8_0", DENSE),
}


@torch.no_grad()
def wide_model(kind, sizes):
    torch.manual_seed(0)
    model = with_layer_scalars(AutoModelForCausalLM.from_config(FAMILIES[kind].config(**sizes)))
    for name, weight in model.named_parameters():
        is_gain = weight.dim() == 1 and name.endswith("weight")
        weight.normal_(mean=weight.mean().item() if is_gain else 0, std=0.2 if is_gain else 0.06)
    return model.eval()


def score_in_llama_cpp(scratch, *model, context=32, chunks=4, text=TEXT):
    """Its chunks of the text, and the loss on their second halves. What it prints can be lost when it exits."""
    (scratch / "text.txt").write_bytes(text.encode())
    flags = ("-f", scratch / "text.txt", "-c", context, "-b", context, "--chunks", chunks, "-t", 1)
    flags += ("--no-escape", "--no-warmup")
    llama_cpp("llama-perplexity", *model, *flags, "--kl-divergence-base", scratch / "scores")
    ids = np.fromfile(scratch / "scores", np.int32, chunks * context, offset=20).reshape(chunks, context)
    targets = ids[:, context // 2 + 1 :].ravel()
    # A row has a scale and an offset, and then a code for each log-probability.
    rows = np.fromfile(scratch / "scores", np.uint16, offset=20 + ids.nbytes).reshape(len(targets), -1)
    scales, offsets = rows[:, :4].copy().view(np.float32).T
    return torch.from_numpy(ids).long(), -np.mean(offsets + scales * rows[np.arange(len(targets)), 4 + targets])


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_model_has_llama_cpps_perplexity(whelp, tmp_path, kind):
    mix, sizes = QUANTIZED[kind]
    save_tokenizer(tmp_path)
    path, context, chunks = tmp_path / "quantized.gguf", 64, 8
    llama_cpp("llama-quantize", as_gguf(whelp, wide_model(kind, sizes), tmp_path), path, mix, 1)
    ids, their_loss = score_in_llama_cpp(tmp_path, "-m", path, context=context, chunks=chunks)
    assert ids.flatten().tolist() == ids_of(whelp, path, TEXT, tmp_path)[: ids.numel()]
    theirs = np.exp(their_loss)

    ids[:, 0] = BOS  # as it begins each chunk
    logits = probe(whelp, path, ids, "cpu", "logits")["logits"].view(chunks, context - 1, -1)
    loss = torch.nn.functional.cross_entropy(
        logits[:, context // 2 :].flatten(0, 1), ids[:, context // 2 + 1 :].flatten()
    )
    print(f"{loss.exp():.3f} in whelp, {theirs:.3f} in llama.cpp")
    assert loss.exp().item() == pytest.approx(theirs, rel=0.005)
    whelp("export", path, "--format", "hf", "--out", tmp_path / "floats")
    assert_close({"logits": logits.flatten(0, 1)}, {"logits": logits_of(load(tmp_path / "floats"), ids)})


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_the_rows_of_queries_and_keys_are_put_back_by_head(whelp, tmp_path, kind):
    save_tokenizer(tmp_path)
    model = wide_model(kind, SIX_HEADS)
    path = as_gguf(whelp, model, tmp_path)
    for name, heads in [("q", 6), ("k", 2)]:
        weight = model.state_dict()[f"model.layers.0.self_attn.{name}_proj.weight"]
        paired = weight.view(heads, 2, 8, -1).transpose(1, 2).reshape(weight.shape)
        assert np.array_equal(tensors_in(path)[f"blk.0.attn_{name}.weight"], paired if kind == "llama" else weight)
    assert_same_logits(whelp, path, model)


@pytest.fixture(scope="module")
def files(whelp, tmp_path_factory):
    """Gives a family's model and its file."""
    made = {}

    def make(kind):
        if kind not in made:
            folder = tmp_path_factory.mktemp(kind)
            model = new_model(kind, folder)
            made[kind] = model, as_gguf(whelp, model, folder)
        return made[kind]

    return make


def test_gemmas_norms_have_their_1_only_in_the_file(whelp, tmp_path, files):
    model, path = files("gemma3_text")
    whelp("export", path, "--format", "hf", "--out", tmp_path / "back")
    whelp("export", path, "--format", "gguf", "--out", tmp_path / "again.gguf")
    weight = model.model.norm.weight.detach()
    torch.testing.assert_close(load(tmp_path / "back").model.norm.weight, weight, rtol=0, atol=1e-6)
    for file in (path, tmp_path / "again.gguf"):
        assert np.array_equal(tensors_in(file)["output_norm.weight"], weight + 1)


DEFAULTS = dict.fromkeys(["{}.vocab_size", "{}.attention.key_length", "{}.attention.value_length"], ...)
SPARE = np.ones((8, 32))
CONVERTED = {
    "qwen2": (
        DEFAULTS | {"{}.rope.dimension_count": ..., "{}.rope.scaling.type": "none", "{}.use_parallel_residual": True},
        {},
    ),
    "gemma4_text": ({"{}.attention.head_count_kv": 2}, {"blk.3.attn_k.weight": SPARE, "blk.3.attn_v.weight": SPARE}),
    "gemma3_text": (
        {"{}.attention.sliding_window_pattern": [True, False, True]}
        | {"{}.mm.tokens_per_image": 256, "{}.vision.block_count": 27},
        {},
    ),
    "ministral3": (
        {"{}.rope.scaling.attn_factor": ..., "{}.rope.scaling.yarn_log_multiplier": 1.0}
        | {"{}.rope.scaling.yarn_beta_fast": 32.0},
        {},
    ),
    "phi4-mini": (
        DEFAULTS | {"{}.context_length": 131072, "{}.attention.sliding_window": 262144},
        {"rope_factors_long.weight": LONGROPE["long_factor"]},
    ),
    "qwen3_5_text": (
        {"{}.block_count": 3, "{}.nextn_predict_layers": 1, "{}.full_attention_interval": 4}
        | {"{}.attention.recurrent_layers": [True, False, False], "{}.rope.dimension_sections": [11, 11, 10, 0]},
        {"blk.2.nextn.eh_proj.weight": SPARE},
    ),
    "smollm3": ({"{}.attention.rope_pattern": [True, True, True, False]}, {}),
}


@pytest.mark.parametrize("kind", CONVERTED)
def test_what_llama_cpps_converter_writes_otherwise(whelp, files, kind):
    model, path = files(kind)
    assert_same_logits(whelp, edited(path, *CONVERTED[kind]), model)


def test_the_divisors_of_llama_3_give_its_settings(whelp, tmp_path):
    scaling = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling |= {"original_max_position_embeddings": 8192}
    save_tokenizer(tmp_path)
    model = wide_model("llama3", {"head_dim": 64, "rope_theta": 500000.0, "rope_scaling": scaling})
    whelp("export", as_gguf(whelp, model, tmp_path), "--format", "hf", "--out", tmp_path / "back")
    assert json.loads((tmp_path / "back" / "config.json").read_text())["rope_scaling"] == scaling


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "'mamba', but of GGUF files whelp runs only"),
        ({"general.type": "adapter"}, {}, "is not a model"),
        ({"prism.hadamard.version": 1}, {}, "'prism.hadamard.version'"),
        ({"{}.expert_count": 8}, {}, "'llama.expert_count' is 8"),
        ({"{}.attention.clamp_kqv": 8.0}, {}, "'llama.attention.clamp_kqv'"),
        ({"{}.attention.causal": False}, {}, "'llama.attention.causal' is false"),
        ({"{}.attention.head_count_kv": [2, 1]}, {}, "'llama.attention.head_count_kv' is [2,1]"),
        ({"{}.rope.scaling.type": "dynamic"}, {}, "dynamic"),
        ({"{}.block_count": ...}, {}, "lacks the key llama.block_count"),
        ({"tokenizer.ggml.pre": "deepseek-llm"}, {}, "'deepseek-llm'"),
        ({"tokenizer.ggml.model": "t5"}, {}, "'t5'"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, {}, "'tokenizer.ggml.normalizer.lowercase'"),
        ({}, {"rope_freqs.weight": [1, 4, 2, 8]}, "rope_freqs.weight"),
        ({}, {"blk.1.ffn_up.weight": ...}, "no tensor 'blk.1.ffn_up.weight'"),
        ({}, {"blk.1.ffn_up.weight": SPARE}, "'blk.1.ffn_up.weight' is f32[8, 32]"),
        ({}, {"blk.0.attn_sinks.weight": SPARE}, "'blk.0.attn_sinks.weight'"),
    ],
)
def test_what_whelp_cannot_follow_is_refused_by_name(whelp, files, keys, tensors, message):
    assert message in whelp.refusal("generate", edited(files("llama")[1], keys, tensors), "--prompt", "a")


def test_scores_alone_give_llama_cpps_tokens(whelp, tmp_path):
    """SentencePiece's scores need not follow any list of merges."""
    path = as_gguf(whelp, save_random("llama-biased", tmp_path), tmp_path)
    count = len(gguf.GGUFReader(path).fields["tokenizer.ggml.scores"].data)
    scores = {"tokenizer.ggml.scores": (-np.random.default_rng(0).permutation(count)).astype(float).tolist()}
    shuffled = edited(path, scores | {"tokenizer.ggml.add_space_prefix": ..., "tokenizer.ggml.add_bos_token": ...})
    text = " ".join(text_of("scores", 300).split()) + STRANGE
    ids = ids_of(whelp, shuffled, text, tmp_path)
    assert ids != ids_of(whelp, path, text, tmp_path)
    flags = ("-f", tmp_path / "text.txt", "--ids", "--no-escape", "--log-disable")
    assert ids == json.loads(llama_cpp("llama-tokenize", "-m", shuffled, *flags))


def test_ends_and_sampling_settings_come_with_the_file(whelp, tmp_path, files):
    keys = {"tokenizer.ggml.eot_token_id": 7, "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    whelp("export", edited(files("llama")[1], keys), "--format", "hf", "--out", tmp_path / "back")
    config = json.loads((tmp_path / "back" / "generation_config.json").read_text())
    assert config["eos_token_id"] == [257, 7, 258]
    assert config.items() >= {"do_sample": True, "temperature": 0.6, "top_k": 20}.items()


@pytest.mark.parametrize("name", ["<end_of_turn>", "<|tool_response>", "<|end|>"])
def test_an_end_that_llama_cpp_knows_by_name_needs_no_key(whelp, tmp_path, files, name):
    path = files("llama")[1]
    tokens = gguf.GGUFReader(path).fields["tokenizer.ggml.tokens"].contents()
    tokens[258] = name
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eot_token_id": ...}
    whelp("export", edited(path, keys), "--format", "hf", "--out", tmp_path / "back")
    assert json.loads((tmp_path / "back" / "generation_config.json").read_text())["eos_token_id"] == [257, 258]


def test_a_gap_between_ids_stays_one(whelp, tmp_path):
    """As in Phi-4-mini, whose file could otherwise not be compared with its folder."""
    folder = tmp_path / "model"
    model = new_model("llama", folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["added_tokens"][-1]["id"] += 2
    tokenizer["model"]["vocab"] |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    path = as_gguf(whelp, model, folder)
    whelp("export", path, "--format", "hf", "--out", tmp_path / "back")
    assert Tokenizer.from_file(str(tmp_path / "back" / "tokenizer.json")).get_vocab() == tokenizer["model"]["vocab"]
    assert ids_of(whelp, path, "a wolf<|end|>", tmp_path)[-1] == 260
    assert whelp.json("eval", path, tmp_path / "text.txt", "--against", folder, *F32)["kl_divergence"] < 1e-5


def test_shards(whelp, tmp_path, files):
    _, path = files("llama")
    llama_cpp("llama-gguf-split", "--split-max-tensors", 8, path, tmp_path / "wolf")
    first, second, third = sorted(tmp_path.glob("wolf-*.gguf"))
    assert generate(whelp, first, "a wolf")["ids"] == generate(whelp, path.parent, "a wolf")["ids"]
    assert f"give '{first.name}'" in whelp.refusal("generate", second, "--prompt", "a")
    assert "name one of its GGUF files" in whelp.refusal("generate", tmp_path, "--prompt", "a")
    third.write_bytes(second.read_bytes())
    assert "twice" in whelp.refusal("generate", first, "--prompt", "a")
    third.unlink()
    assert f"{third.name}' is missing" in whelp.refusal("generate", first, "--prompt", "a")


@pytest.mark.parametrize("tokenizer", ["char", "byte"])
def test_a_model_from_scratch_keeps_its_tokenizer(whelp, new_run, tmp_path, tokenizer):
    run = new_run(tokenizer=tokenizer, steps=6)
    whelp(*run.args())
    whelp("export", run.out, "--format", "gguf", "--out", tmp_path / "a.gguf")
    whelp("export", tmp_path / "a.gguf", "--format", "hf", "--out", tmp_path / "back")
    assert (tmp_path / "back" / "tokenizer.json").read_bytes() == (run.out / "tokenizer.json").read_bytes()
    assert json.loads((tmp_path / "back" / "config.json").read_text())["eos_token_id"] is None


def test_an_adapter_finds_its_file(whelp, tmp_path, files, verse):
    """Even one that is a link to a nameless blob, as in the hub's cache."""
    (tmp_path / "blob").write_bytes(files("llama")[1].read_bytes())
    (tmp_path / "base.gguf").symlink_to("blob")
    recipe = ("--lora", 2, "--steps", 2, "--context", 16, "--sample-every", 0)
    whelp("train", verse, "--model", "base.gguf", "--out", "run", *recipe, *F32, cwd=tmp_path)
    assert (
        json.loads((tmp_path / "run" / "adapter_config.json").read_text())["base_model_name_or_path"] == "./base.gguf"
    )
    assert generate(whelp, tmp_path / "run", "a wolf")["ids"]
