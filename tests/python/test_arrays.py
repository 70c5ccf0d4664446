"""The arrays that a model gives out are those of transformers, and NumPy and PyTorch share their memory."""

import gc
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import whelp
from conftest import DEVICE
from safetensors.numpy import load_file
from test_adapters import adapt_with_peft
from test_fine_tuning import write_model
from transformers import AutoTokenizer
from tuning import chat, ids_of, load

STORED = Path(__file__).parents[1] / "stored"
TEXT = "Under the old bridge lives a wolf, café and all."
CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture(scope="module", params=["gpt2", "qwen3", "adapter"])
def pair(request, tmp_path_factory):
    """A model in whelp, and in transformers."""
    root = tmp_path_factory.mktemp(request.param)
    folder = write_model(root / "base", "llama" if request.param == "adapter" else request.param)
    if request.param == "adapter":
        peer = adapt_with_peft(folder, root / "adapter", lora_alpha=1, trainable_token_indices=[68, 3]).get_base_model()
        folder = root / "adapter"
    else:
        peer = load(folder).eval()
    with whelp.load(folder, device=DEVICE, precision="f32") as model:
        yield model, peer.requires_grad_(False)


def logprobs_in(peer, ids):
    ids = torch.tensor(ids)
    return peer(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def test_logprobs_of_many_sequences_are_those_of_transformers(pair):
    model, peer = pair
    random = np.random.default_rng(0)
    sequences = [random.integers(model.tokenizer.size, size=length) for length in (7, 1, 70, 2, 33, 20, 34)]
    for ids, ours in zip(sequences, model.logprobs(sequences), strict=True):
        assert (ours.dtype, ours.shape) == (np.float32, (len(ids) - 1,))
        np.testing.assert_allclose(ours, logprobs_in(peer, ids), **CLOSE)
    assert model.logprobs([]) == []


def test_logprobs_take_a_text_ids_or_a_chat(pair):
    model, peer = pair
    ids, messages = model.tokenizer.encode(TEXT), chat("Hungry?")
    tokenizer = AutoTokenizer.from_pretrained(model.info.path.parent / "base")
    for prompt, tokens in (
        (TEXT, ids),
        (ids, ids),
        (messages, ids_of(tokenizer, messages, add_generation_prompt=True)),
    ):
        np.testing.assert_allclose(model.logprobs(prompt), logprobs_in(peer, tokens), **CLOSE)


def test_logits_are_those_of_transformers(pair):
    model, peer = pair
    theirs = peer(torch.tensor([model.tokenizer.encode(TEXT)])).logits[0, :, : model.tokenizer.size]
    np.testing.assert_allclose(model.logits(TEXT), theirs, **CLOSE)


def test_activations_are_what_forward_hooks_see(pair):
    model, peer = pair
    seen, modules = {}, dict(peer.named_modules())
    for name in model.activation_names:
        # What the attention heads give has no module of its own, but is the input of the output projection.
        if name.endswith(".heads"):
            projection = modules.get(name.replace("heads", "o_proj")) or modules[name.replace("heads", "c_proj")]
            projection.register_forward_pre_hook(lambda _, inputs, name=name: seen.update({name: inputs}))
        else:
            modules[name].register_forward_hook(lambda _, __, output, name=name: seen.update({name: output}))
    ids = model.tokenizer.encode(TEXT)
    peer(torch.tensor([ids]))

    ours = model.activations(TEXT)
    assert list(ours) == model.activation_names
    assert {"transformer.h.1", "transformer.h.1.mlp"} <= ours.keys() or {
        "model.layers.1.mlp",
        "model.norm",
    } <= ours.keys()
    for name, array in ours.items():
        theirs = seen[name][0] if isinstance(seen[name], tuple) else seen[name]
        np.testing.assert_allclose(array, theirs.reshape(len(ids), -1), **CLOSE, err_msg=name)
    for name in model.activation_names[-3:]:
        alone = model.activations(ids[:5], name)
        assert list(alone) == [name]
        np.testing.assert_allclose(alone[name], ours[name][:5], **CLOSE)


def test_weights_are_those_of_transformers(pair):
    model, peer = pair
    theirs = {name.replace(".base_layer", "").replace(".default", ""): value for name, value in peer.named_parameters()}
    if rows := [name for name in theirs if name.endswith("trainable_tokens_delta")]:
        table = theirs.pop("model.embed_tokens.token_adapter.weight").clone()
        table[[68, 3]] = theirs.pop(rows[0])
        theirs["model.embed_tokens.weight"] = table
    assert model.weights.keys() == theirs.keys()
    for name, ours in model.weights.items():
        np.testing.assert_array_equal(ours, theirs[name], err_msg=name, strict=True)


def test_a_packed_models_weights_are_its_codes_times_their_scales():
    trained = whelp.load(STORED / "bdh-v1", device=DEVICE).weights
    packed = whelp.load(STORED / "packed-v2.safetensors", device=DEVICE).weights
    for name, stored in load_file(STORED / "bdh-v1" / "model.safetensors").items():
        np.testing.assert_array_equal(trained[name], stored, strict=True)
    scales = np.abs(trained["encoder"]).mean(axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(packed["encoder"], (trained["encoder"] / scales).round().clip(-1, 1) * scales, rtol=1e-5)
    np.testing.assert_allclose(packed["decoder"], np.sign(trained["decoder"]) * np.abs(trained["decoder"]).mean(), 1e-5)
    np.testing.assert_array_equal(packed["lm_head"], trained["lm_head"])


def test_a_recurrent_models_logprobs_give_the_perplexity_of_eval(tmp_path):
    model, text = whelp.load(STORED / "bdh-v1", device=DEVICE, precision="f32"), "the cat sat on"
    (tmp_path / "text.txt").write_text(text)
    assert model.eval(tmp_path / "text.txt").perplexity == pytest.approx(math.exp(-model.logprobs(text).mean()), 1e-4)
    assert all(np.isfinite(array).all() and len(array) == len(text) for array in model.activations(text).values())


def test_arrays_are_shared_through_dlpack_and_outlive_their_model():
    with whelp.load(STORED / "model-v1", device=DEVICE) as model:
        arrays = [model.logits("the"), model.logprobs("the"), model.weights["transformer.wte.weight"]]
        arrays.append(model.activations("the", "transformer.h.0")["transformer.h.0"])
        model.weights["transformer.wte.weight"][:] = 0
        assert model.weights["transformer.wte.weight"].any()
    copies = [array.copy() for array in arrays]
    addresses = [array.ctypes.data for array in arrays]
    assert [np.from_dlpack(array).ctypes.data for array in arrays] == addresses
    tensors = [torch.from_dlpack(array) for array in arrays]
    del model, arrays
    gc.collect()
    assert [tensor.data_ptr() for tensor in tensors] == addresses
    for tensor, copy in zip(tensors, copies, strict=True):
        np.testing.assert_array_equal(tensor, copy)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.logprobs([1] * 17), "the context of 16, not 17"),
        (lambda model: model.logprobs(["the", [1] * 17]), "^sequence 1: "),
        (lambda model: model.logprobs(["the", [99]]), r"prompt\[1\]"),
        (lambda model: model.activations([1] * 17), "the context of 16, not 17"),
        (lambda model: model.activations("the", "h.0"), "no activation 'h.0'"),
        (lambda model: model.activations("the", [0]), "^names must be"),
    ],
)
def test_refusals(call, message):
    model = whelp.load(STORED / "model-v1", device=DEVICE)
    with pytest.raises(whelp.InputError, match=message):
        call(model)
    assert model.weights.get("wte") is None
