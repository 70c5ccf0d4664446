"""`whelp export --calibrate`, and the calibration of a tuned run on its own data."""

import signal

import families
import pytest
import torch
import transformers
import whelp as package
from families import F32, FAMILIES
from tokenizers import Tokenizer
from tuning import write_chats

FOUR_BITS = ("--format", "gguf", "--quant", "q4_0", *F32)
# Rows must be whole blocks. Each of these reads its matrices in a way of its own.
WIDE = {"hidden_size": 64, "intermediate_size": 96}
SIZES = {
    "llama": WIDE,
    "gpt2-untied": {"hidden_size": 64},
    "olmo2": WIDE,
    "gemma4_text": WIDE | {"hidden_size_per_layer_input": 32},
    "qwen3_5_text": WIDE | {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "qwen3_moe": WIDE | {"moe_intermediate_size": 64},
}


def new_model(kind, folder):
    torch.manual_seed(0)
    model = families.randomized(transformers.AutoModelForCausalLM.from_config(FAMILIES[kind].config(**SIZES[kind])))
    model.save_pretrained(folder)
    families.save_tokenizer(folder)
    return model


@pytest.fixture(scope="module")
def text(verse, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(verse.read_text().replace("é", "e")[:3000])
    return path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    new_model("llama", folder)
    return folder


def as_floats(whelp, file):
    whelp("export", file, "--format", "hf", "--out", file.with_suffix(""))
    return families.load(file.with_suffix(""))


def calls_of_matrices(model, ids):
    """The arguments and the result of each module that multiplies by a matrix."""
    calls = {}
    for name, module in model.named_modules():
        if any(own.dim() > 1 for own in module.parameters(recurse=False)) and not hasattr(module, "num_embeddings"):
            module.register_forward_hook(lambda _, given, result, name=name: calls.update({name: (given, result)}))
    model(ids)
    return {name: call for name, call in calls.items() if isinstance(call[1], torch.Tensor)}


@pytest.mark.parametrize("kind", SIZES)
@torch.no_grad()
def test_every_layer_keeps_its_outputs_better(whelp, kind, text, tmp_path):
    source = new_model(kind, tmp_path / "source")
    plain = whelp.json("export", tmp_path / "source", *FOUR_BITS, "--out", tmp_path / "plain.gguf")
    report = whelp.json("export", tmp_path / "source", *FOUR_BITS, "--out", tmp_path / "own.gguf", "--calibrate", text)
    assert report["bytes"] == plain["bytes"]
    assert "kl_divergence" not in plain

    # The last tenth is held out.
    ids = torch.tensor([Tokenizer.from_file(str(tmp_path / "source" / "tokenizer.json")).encode(text.read_text()).ids])
    held_out = ids[:, -300:-1]
    rounded = [as_floats(whelp, tmp_path / name) for name in ("own.gguf", "plain.gguf")]
    ratios = {}
    for name, (given, result) in calls_of_matrices(source, held_out).items():
        own, other = ((model.get_submodule(name)(*given) - result).square().sum().item() for model in rounded)
        if other > 1e-4 * result.square().sum():  # else the file holds it as floats
            ratios[name] = own / other
    print(ratios)
    assert len(ratios) >= 8
    assert {name: ratio for name, ratio in ratios.items() if not ratio < 1} == {}
    assert sum(ratios.values()) / len(ratios) < 0.7

    p, q = (model(held_out).logits[0].log_softmax(-1) for model in (source, rounded[0]))
    assert (report["tokens"], report["held_out"]) == (299, True)
    assert report["kl_divergence"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=2e-3)
    assert not list(tmp_path.glob(".*"))


@torch.no_grad()
def test_a_token_with_massive_activations_does_not_spoil_the_others(whelp, text, tmp_path):
    # OLMo 2 has no norm between its embedding and its first matrices.
    source = new_model("olmo2", tmp_path / "source")
    tokenizer = Tokenizer.from_file(str(tmp_path / "source" / "tokenizer.json"))
    source.model.embed_tokens.weight[tokenizer.token_to_id("Z"), [5, 40]] = 1e4
    source.save_pretrained(tmp_path / "source")
    (tmp_path / "text.txt").write_text("Z" + text.read_text())

    x = source.model.embed_tokens(torch.tensor(tokenizer.encode(text.read_text()[-300:]).ids[1:]))
    errors = {}
    for name, data in (("own", tmp_path / "text.txt"), ("plain", "none")):
        whelp("export", tmp_path / "source", *FOUR_BITS, "--out", tmp_path / f"{name}.gguf", "--calibrate", data)
        exact, rounded = (
            each.model.layers[0].self_attn.q_proj for each in (source, as_floats(whelp, tmp_path / f"{name}.gguf"))
        )
        errors[name] = (rounded(x) - exact(x)).square().sum()
    assert errors["own"] < 0.7 * errors["plain"]


@pytest.mark.parametrize("device", [name for name in families.DEVICES if name != "reference"])
def test_any_device_will_do(llama, text, tmp_path, device):
    options = {"format": "gguf", "quant": "q4_0"}
    calibrated = package.export(llama, tmp_path / "own.gguf", calibrate=text, device=device, **options)
    with package.load(package.export(llama, tmp_path / "plain.gguf", **options), device=families.DEVICE) as plain:
        lost = plain.eval(text, context=299, against=llama).divergence
    assert 0 < calibrated.divergence.kl_divergence < 0.8 * lost.kl_divergence


def test_experts_that_saw_few_tokens_are_rounded_plainly(whelp, tmp_path):
    new_model("qwen3_moe", tmp_path / "source")
    # Its padding would be enough for some.
    chats = write_chats(tmp_path / "chats.jsonl", {"Hi": "Yo"})
    for name, data in (("own", chats), ("plain", "none")):
        whelp("export", tmp_path / "source", *FOUR_BITS, "--out", tmp_path / f"{name}.gguf", "--calibrate", data)
    own, plain = (as_floats(whelp, tmp_path / f"{name}.gguf").model.layers[0] for name in ("own", "plain"))
    assert torch.equal(own.mlp.experts.down_proj, plain.mlp.experts.down_proj)
    assert not torch.equal(own.self_attn.q_proj.weight, plain.self_attn.q_proj.weight)


@pytest.mark.parametrize("tuning", [(), ("--lora", 4), ("--lora", 4, "--quant", "q4_0")])
def test_a_tuned_run_takes_its_own_data_while_that_is_at_hand(whelp, llama, tmp_path, tuning):
    chats, run, out = write_chats(tmp_path / "chats.jsonl"), tmp_path / "run", tmp_path / "model.gguf"
    whelp(
        "train",
        chats,
        "--model",
        llama,
        "--out",
        run,
        "--steps",
        20,
        "--lr",
        0.02,
        "--system",
        "Be brief.",
        *tuning,
        *F32,
    )
    export = ("export", run, *FOUR_BITS, "--out", out, "--force")
    scoring = ("eval", out, chats, "--against", run, "--system", "Be brief.", *F32)

    report = whelp.json(*export)
    assert report["held_out"] is False
    assert report["kl_divergence"] == pytest.approx(whelp.json(*scoring)["kl_divergence"], rel=1e-3)
    assert "kl_divergence" not in whelp.json(*export, "--calibrate", "none")
    assert report["kl_divergence"] < whelp.json(*scoring)["kl_divergence"]
    plain = out.read_bytes()

    write_chats(chats, {"Another": "text"})
    assert "not at hand (it has changed since the run); --calibrate names" in whelp(*export).stderr
    chats.unlink()
    assert "not at hand (cannot find" in whelp(*export).stderr
    assert out.read_bytes() == plain


def test_an_interrupt_leaves_no_part_of_the_file(start, llama, verse, tmp_path):
    process = start("export", llama, *FOUR_BITS, "--out", tmp_path / "model.gguf", "--calibrate", verse)
    assert any(b"calibrating on" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    left = {130: [], 0: ["Modelfile", "model.gguf"]}[process.wait()]  # it may have been quicker than the signal
    assert sorted(path.name for path in tmp_path.iterdir()) == left


def test_refuses_bad_data_and_leaves_nothing(whelp, llama, tmp_path):
    export = ("export", llama, *FOUR_BITS, "--out", tmp_path / "model.gguf", "--calibrate", tmp_path / "short.txt")
    assert "short.txt" in whelp.refusal(*export)
    (tmp_path / "short.txt").write_text("A few words.")
    assert "the text has only 12 tokens" in whelp.refusal(*export)
    assert [path.name for path in tmp_path.iterdir()] == ["short.txt"]
