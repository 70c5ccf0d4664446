"""Models that are defined in Python."""

import gc
import inspect
import json
import math
import runpy
import time
import weakref

import numpy as np
import pytest
import torch
import whelp
from conftest import DEVICE, REPOSITORY, TINY
from torch.nn import functional
from transformers.activations import ACT2FN
from whelp import nn

EXAMPLE = REPOSITORY / "examples" / "python" / "nanogpt.py"
NanoGPT = runpy.run_path(str(EXAMPLE))["NanoGPT"]
PEER = runpy.run_path(str(REPOSITORY / "bench" / "torch_peer.py"))
SETTINGS = {**TINY, "layers": 2, "steps": 4, "warmup": 0, "sample_every": 0, "progress": False}
SETTINGS |= {"device": DEVICE, "precision": "f32", "deterministic": True}
ON_DEVICE = {"device": DEVICE, "precision": "f32"}


def around(body):
    """An embedding, `body`, and a head that shares the embedding's table."""

    class Around(nn.Definition):
        def logits(self, root, sizes):
            words = nn.table(root / "words", sizes.vocabulary, sizes.width, std=0.5)
            return nn.output_head(body(root, nn.token_embedding(words)), words)

    return Around


def losses_of(text, out, **settings):
    with whelp.Trainer(text, out=out, **SETTINGS | settings) as trainer:
        return [step.loss for step in trainer]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def step_from_trained_weights(text, out, definition, **settings):
    """The ids, the weights before a step on them, its loss and its gradients. By then no norm's weight is 1."""
    with whelp.Trainer(text, out=out, definition=definition, **SETTINGS | {"lr": 0.05} | settings) as trainer:
        trainer.step()
        trainer.step()
        ids = torch.randint(trainer.plan.vocabulary, (4, 17), generator=torch.Generator().manual_seed(0))
        weights = {name: torch.tensor(array, dtype=torch.float64) for name, array in trainer.weights.items()}
        loss = trainer.step(ids.tolist()).loss
        return ids, weights, loss, dict(trainer.gradients)


def assert_near(ours, theirs, name):
    assert np.linalg.norm(ours - theirs.numpy()) <= 1e-4 * np.linalg.norm(theirs.numpy()), name


def test_nanogpt_has_the_loss_and_the_gradients_of_pytorch(verse, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 60
    # A cap as low as the logits, so that it matters.
    ids, weights, loss, gradients = step_from_trained_weights(verse, tmp_path, NanoGPT(soft_cap=1.5))

    sizes = PEER["Workload"](len(weights["wte.weight"]), 16, 2, 2, 32, dropout=0, batch_size=4, soft_cap=1.5)
    peer = PEER["NanoGpt"](sizes).double()
    parameters = dict(peer.named_parameters())
    assert len(parameters) == len(weights)
    twins = {name: parameters[name.replace("attn.", "").replace("mlp.", "")] for name in weights}

    def as_stored(name, tensor):
        return tensor.t() if name.startswith("h.") else tensor

    for name, twin in twins.items():
        as_stored(name, twin.data).copy_(weights[name])
    expected = peer(ids[:, :-1], ids[:, 1:])
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, twin in twins.items():
        assert_near(gradients[name], as_stored(name, twin.grad), name)


def formulas(root, x):
    """tests/api/defined_models.h has its twin."""
    centered = x - nn.row_mean(x)
    x = centered * nn.rsqrt(nn.row_sum(centered**2) / 32 + 0.1) * (1 + nn.parameter(root / "gain", 32, std=0.1))
    qkv = nn.stacked_linear(root / "attn", x, {"q": 32, "k": 16, "v": 16}, std=0.3)
    x = x + nn.causal_attention(root / "attn", qkv, heads=2, kv_heads=1, rotary_base=100, window=5, qk_norm=True)
    hidden = nn.gated_activation("gelu", nn.linear(root / "up", nn.rms_norm(x), 64, std=0.3, transposed=True))
    first, _, last = nn.split(hidden, [8, 8, 16])
    heads = nn.softmax(nn.reshape(last, 4) * nn.parameter(root / "sharpness", 4, mean=2))
    leaky = nn.leaky_relu(nn.slice(x, 4, 8), negative_slope=0.25)
    return nn.concat([nn.where(first > 0.1, first, -first), nn.reshape(heads, 16), leaky]) + nn.tanh(nn.row_max(x))


def formulas_in_pytorch(weights, ids):
    def weight(name):
        return weights[f"{name}.weight"]

    def linear(name, x):
        return functional.linear(x, weight(name), weights[f"{name}.bias"])

    def rms_norm(x):
        return functional.rms_norm(x, x.shape[-1:], eps=1e-5)

    positions = torch.arange(ids.shape[1])
    angles = positions[:, None] * 100 ** -(torch.arange(8).double() / 8)

    def heads_of(name, x):
        left, right = (
            (rms_norm(linear(name, x).unflatten(-1, (-1, 16))) * weight(f"{name}_norm")).transpose(1, 2).chunk(2, -1)
        )
        return torch.cat([left * angles.cos() - right * angles.sin(), right * angles.cos() + left * angles.sin()], -1)

    x = functional.layer_norm(weight("words")[ids], [32], 1 + weight("gain"), eps=0.1)
    distance = positions[:, None] - positions
    scores = (heads_of("attn.q", x) @ heads_of("attn.k", x).mT / 4).masked_fill(
        (distance < 0) | (distance >= 5), -math.inf
    )
    x = x + (scores.softmax(-1) @ linear("attn.v", x)[:, None]).transpose(1, 2).flatten(2)
    gate, up = linear("up", rms_norm(x)).chunk(2, -1)
    first, _, last = (functional.gelu(gate) * up).split([8, 8, 16], -1)
    heads = (last.unflatten(-1, (4, 4)) * weight("sharpness")).softmax(-1).flatten(2)
    parts = [torch.where(first > 0.1, first, -first), heads, functional.leaky_relu(x[..., 4:12], 0.25)]
    return (torch.cat(parts, -1) + x.amax(-1, keepdim=True).tanh()) @ weight("words").t()


def test_primitives_and_layers_compute_what_pytorch_does(verse, tmp_path):
    ids, weights, loss, gradients = step_from_trained_weights(verse, tmp_path, around(formulas))
    for tensor in weights.values():
        tensor.requires_grad_()
    expected = functional.cross_entropy(formulas_in_pytorch(weights, ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    for name, tensor in weights.items():
        assert_near(gradients[name], tensor.grad, name)


@pytest.mark.parametrize("device", [DEVICE, "reference"])
@pytest.mark.parametrize(("qk_norm", "rotated"), [(False, 0), (False, 12), (False, 16), (True, 12), (True, 16)])
def test_scales_offsets_and_partial_rotation_compute_what_pytorch_does(verse, tmp_path, qk_norm, rotated, device):
    options = {"heads": 2, "scale": 0.4, "qk_norm": qk_norm, "qk_norm_offset": 1}
    options |= {"rotary_base": 50, "rotary_size": rotated, "rotary_scale": 1.3} if rotated else {}

    def body(root, x):
        qkv = nn.linear(root / "qkv", x, 96, std=0.3, bias=False)
        return nn.rms_norm(root / "norm", x + nn.causal_attention(root, qkv, **options), offset=1)

    ids, weights, loss, gradients = step_from_trained_weights(verse, tmp_path, around(body), device=device)
    for tensor in weights.values():
        tensor.requires_grad_()
    angles = torch.arange(16)[:, None] * 50 ** -(torch.arange(0, rotated, 2).double() / rotated)
    cos, sin = 1.3 * angles.cos(), 1.3 * angles.sin()

    def norm(name, x):
        return functional.rms_norm(x, x.shape[-1:], 1 + weights[f"{name}.weight"], eps=1e-5)

    def ready(name, x):
        left, right, rest = (norm(name, x) if qk_norm else x).split([rotated // 2, rotated // 2, 16 - rotated], -1)
        return torch.cat([left * cos - right * sin, right * cos + left * sin, rest], -1)

    x = weights["words.weight"][ids[:, :-1]]
    q, k, v = (x @ weights["qkv.weight"]).unflatten(-1, (6, 16)).transpose(1, 2).chunk(3, 1)
    mixed = functional.scaled_dot_product_attention(
        ready("q_norm", q), ready("k_norm", k), v, is_causal=True, scale=0.4
    )
    logits = norm("norm", x + mixed.transpose(1, 2).flatten(2)) @ weights["words.weight"].t()
    expected = functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert weights["norm.weight"].abs().max() < 0.2
    for name, tensor in weights.items():
        assert_near(gradients[name], tensor.grad, name)


def test_a_model_has_the_checksum_of_its_twin_in_cpp(tmp_path):
    (tmp_path / "text.txt").write_text("abacad\n" * 30)
    whelp.train(tmp_path / "text.txt", out=tmp_path / "run", definition=around(formulas), **SETTINGS)
    twin = (REPOSITORY / "tests" / "api" / "defined_models.h").read_text()
    assert f'kFormulasChecksum = "{config_of(tmp_path / "run")["definition_checksum"]}"' in twin


def test_a_model_that_was_stored_from_cpp_opens(tmp_path):
    def small(root, x):
        qkv = nn.linear(root / "qkv", nn.layer_norm(root / "norm", x), 24)
        return x + 0.5 * nn.linear(root / "out", nn.gelu_tanh(nn.causal_attention(root, qkv, heads=2)), x.width)

    class Mine(around(small)):
        pass

    (tmp_path / "text.txt").write_text("abacad\nab")
    with whelp.load(REPOSITORY / "tests" / "stored" / "defined-v1", definition=Mine, **ON_DEVICE) as model:
        assert model.eval(tmp_path / "text.txt").loss == pytest.approx(0.320635, abs=1e-5)


class Gpt2(nn.Definition):
    model_type = "my-gpt2"

    def logits(self, root, sizes):
        scope, width, p = root / "transformer", sizes.width, sizes.dropout
        words = nn.table(scope / "wte", sizes.vocabulary, width)
        positions = nn.table(scope / "wpe", sizes.context, width)
        x = nn.checkpoint(nn.dropout(nn.token_embedding(words) + nn.position_embedding(positions), p))
        for layer in range(sizes.layers):
            block = scope / "h" / layer
            qkv = nn.linear(block / "attn.c_attn", nn.layer_norm(block / "ln_1", x), 3 * width)
            mixed = nn.causal_attention(block / "attn", qkv, heads=sizes.heads, dropout=p)
            x += nn.dropout(nn.linear(block / "attn.c_proj", mixed, width, std=0.01), p)
            hidden = nn.gelu_new(nn.linear(block / "mlp.c_fc", nn.layer_norm(block / "ln_2", x), 4 * width))
            x = nn.checkpoint(x + nn.dropout(nn.linear(block / "mlp.c_proj", hidden, width, std=0.01), p))
        return nn.output_head(nn.layer_norm(scope / "ln_f", x), words)


def test_gpt2_trains_to_the_bits_of_the_built_in_one(verse, tmp_path):
    ours, theirs = tmp_path / "defined", tmp_path / "built-in"
    assert losses_of(verse, ours, definition=Gpt2, dropout=0.1) == losses_of(verse, theirs, dropout=0.1)
    assert (ours / "model.safetensors").read_bytes() == (theirs / "model.safetensors").read_bytes()


def test_activations_are_those_of_transformers(verse, tmp_path):
    names = [name for name in dir(nn) if name in ACT2FN and name != "linear"]
    assert {"relu", "relu2", "silu", "gelu", "gelu_new", "gelu_pytorch_tanh"} <= set(names)
    expected = {name: ACT2FN[name] for name in names}
    expected |= {"softplus": functional.softplus, "elu": functional.elu, "soft_cap": lambda x: 30 * (x / 30).tanh()}

    def every(root, x):
        x = nn.named(root / "x", x * 12)
        return sum(nn.named(root / name, getattr(nn, name)(x)) for name in expected) / 100

    out = whelp.train(verse, out=tmp_path, definition=around(every), **SETTINGS | {"steps": 1}).out
    with whelp.load(out, definition=around(every), **ON_DEVICE) as model:
        seen = model.activations("the wolf runs", ["x", *expected])
    x = torch.tensor(seen["x"], dtype=torch.float64)
    for name, function in expected.items():
        np.testing.assert_allclose(seen[name], function(x), rtol=1e-5, atol=1e-5, err_msg=name)


def test_functions_describe_themselves():
    assert str(inspect.signature(nn.soft_cap)).startswith("(x, cap=30.0)")
    assert "exp" in nn.sigmoid.__doc__
    with pytest.raises(AttributeError, match="no_such"):
        _ = nn.no_such


def test_hyperparameters_are_stored_checked_and_restored(verse, tmp_path):
    own = NanoGPT(expansion=2, soft_cap=5)
    whole = losses_of(verse, tmp_path / "whole", definition=own, schedule="constant")
    run = tmp_path / "run"
    first = losses_of(verse, run, definition=own, schedule="constant", steps=2)
    assert config_of(run)["hyperparameters"] == {"expansion": 2, "soft_cap": 5}

    with pytest.raises(whelp.InputError, match=r"began with 'expansion = 2, soft_cap = 5\b.*soft_cap = 6"):
        whelp.train(out=run, resume=True, definition=NanoGPT(expansion=2, soft_cap=6), progress=False)
    with pytest.raises(whelp.InputError, match=r"'nanogpt'.*`definition`"):
        whelp.train(out=run, resume=True, progress=False)
    assert first + losses_of(verse, run, definition=NanoGPT(expansion=2, soft_cap=5.0), resume=True) == whole

    with pytest.raises(whelp.InputError, match=r"'expansion' is 2 in the model, but 4 in the definition"):
        whelp.load(run, definition=NanoGPT())
    exported = whelp.export(run, format="hf", out=tmp_path / "exported", definition=NanoGPT)
    with (
        whelp.load(run, definition=own, **ON_DEVICE) as model,
        whelp.load(exported, definition=NanoGPT, **ON_DEVICE) as copy,
    ):
        logits = model.logits("the wolf")
        assert np.array_equal(logits, copy.logits("the wolf"))
        assert model.generate("the wolf", temperature=0, max_tokens=1) == model.tokenizer.decode([logits[-1].argmax()])


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ([1], "must be an object"),
        ({"other": 1}, "'other', and the definition does not"),
        ({"expansion": [1]}, "cannot be"),
    ],
)
def test_damaged_hyperparameters_are_refused(verse, tmp_path, stored, message):
    whelp.train(verse, out=tmp_path, definition=NanoGPT, **SETTINGS | {"steps": 1})
    (tmp_path / "config.json").write_text(json.dumps(config_of(tmp_path) | {"hyperparameters": stored}))
    with pytest.raises(whelp.InputError, match=f"config.json.*{message}"):
        whelp.load(tmp_path, definition=NanoGPT)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        (lambda root, x: x + nn.linear(root / "up", x, 8), whelp.InputError, "a width of 32 and a width of 8"),
        (lambda root, x: nn.activation("none", x), whelp.InputError, "no activation 'none'.*relu2"),
        (lambda root, x: nn.causal_attention(root, x, x, x, heads=2, scale=0), ValueError, "scale must be above 0"),
        (lambda root, x: nn.causal_attention(root, x, x, x, heads=2, rotary_size=4), whelp.InputError, "need rotary"),
        (
            lambda root, x: nn.causal_attention(root, x, x, x, heads=2, rotary_base=9, rotary_size=18),
            whelp.InputError,
            "rotary_size must be even and from 2 to a head's size, 16",
        ),
        (lambda root, x: nn.rms_norm(root / "n", nn.rms_norm(root / "n", x), offset=1), whelp.InputError, "offset"),
        (lambda root, x: x if x > 0 else -x, TypeError, "nn.where"),
        (lambda root, x: nn.where(x == 0, 1, x), TypeError, "only with < and >"),
        (lambda root, x: x * (x != 0), TypeError, "only with < and >"),
        (lambda root, x: x * (x >= 0), TypeError, "only with < and >"),
        (lambda root, x: x + "1", TypeError, "unsupported operand"),
        (lambda root, x: nn.exp(None), TypeError, "exp takes values and numbers"),
        (lambda root, x: nn.linear(root / "up", x, 1.5), TypeError, "outputs: int"),
        (lambda root, x: {}["my own"], KeyError, "my own"),
    ],
)
def test_a_mistake_is_raised_at_its_line(verse, tmp_path, body, error, message):
    with pytest.raises(error, match=message) as raised:
        whelp.train(verse, out=tmp_path / "run", definition=around(body), **SETTINGS)
    assert any(entry.frame.code.raw is body.__code__ for entry in raised.traceback)
    assert not (tmp_path / "run").exists()


def test_a_parameter_that_no_gradient_reaches_is_named(verse, tmp_path):
    definition = around(lambda root, x: x + nn.stop_gradient(nn.linear(root / "fixed", x, x.width)))
    with pytest.raises(whelp.InputError, match=r"no gradient reaches the parameter 'fixed\.weight'"):
        whelp.train(verse, out=tmp_path, definition=definition, **SETTINGS)


def test_a_subclass_changes_a_default_only_with_an_annotation():
    class Wide(NanoGPT):
        expansion: int = 8

    assert Wide().expansion == 8
    with pytest.raises(whelp.InputError, match=r"Wider\.expansion needs a type annotation"):

        class Wider(Wide):
            expansion = 16


def test_a_stored_model_goes_on_after_whelp_gains_a_family_of_its_name(verse, tmp_path):
    class Namesake(NanoGPT):
        model_type = "llama"

    with pytest.raises(whelp.InputError, match="built in"):
        losses_of(verse, tmp_path / "new", definition=Namesake)
    run = tmp_path / "run"
    whole = losses_of(verse, tmp_path / "whole", definition=NanoGPT, schedule="constant")
    first = losses_of(verse, run, definition=NanoGPT, schedule="constant", steps=2)
    for file in (run / "run.toml", run / "config.json"):
        file.write_text(file.read_text().replace('nanogpt"', 'llama"'))
    assert first + losses_of(verse, run, definition=Namesake, resume=True) == whole
    assert losses_of(verse, tmp_path / "tuned", definition=Namesake, model=run)


class Headless(nn.Definition):
    def logits(self, root, sizes):
        return nn.token_embedding(nn.table(root / "words", sizes.vocabulary, sizes.width))


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (formulas, "must be a subclass of whelp.nn.Definition"),
        (Headless, "Headless.logits must return what nn.output_head does"),
        (NanoGPT(expansion=[4]), "`expansion` must be"),
        (NanoGPT(soft_cap=math.inf), "'soft_cap' must be finite"),
    ],
)
def test_what_is_no_definition_is_refused(verse, tmp_path, definition, message):
    with pytest.raises(whelp.InputError, match=message):
        whelp.train(verse, out=tmp_path / "run", definition=definition, **SETTINGS)


def test_the_engine_holds_a_definition_as_long_as_it_needs_it(verse, tmp_path):
    definition = NanoGPT()
    alive = weakref.ref(definition)
    whelp.train(verse, out=tmp_path, definition=definition, **SETTINGS)
    with whelp.load(tmp_path, definition=definition, **ON_DEVICE) as model:
        del definition
        gc.collect()
        assert math.isfinite(model.eval(["the wolf runs"], context=8).loss)
    time.sleep(0)
    gc.collect()
    assert alive() is None
