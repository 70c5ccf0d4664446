"""LoRA on blocks: what is trained is what runs, in whelp, merged, and in llama.cpp."""

import json

import numpy as np
import pytest
import torch
import transformers
import tuning
import whelp as api
from conftest import Run
from families import BOS, END, EOS, F32, probe, save_tokenizer
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_gguf import TEXT, llama_cpp
from test_gguf_loading import DENSE, QUANTIZED, score_in_llama_cpp, tensors_in, wide_model
from test_stopping import trained_tokens, write_base

PLAIN = {"context": 128, "val": 0, "warmup": 0, "schedule": "constant", "precision": "f32", "lora": 4}
PLAIN |= {"lora_layout": tuning.LORA_LAYOUT}
ADAPTER = "adapter_model.safetensors"


def write_model(folder, kind="llama"):
    """It stops at the end of a turn, so no token's rows train."""
    sizes = QUANTIZED[kind][1] if kind in QUANTIZED else DENSE
    wide_model(kind, sizes | {"eos_token_id": [EOS, END]}).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def rounded(whelp, folder, mix="q4_k_m"):
    path = folder.with_suffix(f".{mix}.gguf")
    whelp("export", folder, "--format", "gguf", "--quant", mix, "--out", path)
    return path


def rounded_by_llama_cpp(whelp, folder):
    path = folder.with_suffix(".theirs.gguf")
    llama_cpp("llama-quantize", rounded(whelp, folder, "f16"), path, "Q4_K_M", 1)
    return path


def bytes_in(path):
    return {name: data.tobytes() for name, data in tensors_in(path).items()}


def loss_of(whelp, model, data, *flags):
    return whelp.json("eval", model, data, *F32, *flags)["loss"]


def rewrite(adapter, **metadata):
    with safe_open(adapter / ADAPTER, "pt") as file:
        metadata = file.metadata() | metadata
    save_file(load_file(adapter / ADAPTER), adapter / ADAPTER, metadata)


def fingerprint(adapter):
    with safe_open(adapter / ADAPTER, "pt") as file:
        return file.metadata()["base_fingerprint"]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return tuning.write_chats(tmp_path_factory.mktemp("chats") / "chats.jsonl")


@pytest.fixture
def qlora(chats, tmp_path):
    return lambda base, name="run", **own: Run(chats, tmp_path / name, tuning.UNSET | PLAIN | {"model": base} | own)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("base") / "floats")


@pytest.fixture(scope="module")
def file(whelp, base):
    return rounded(whelp, base)


@pytest.fixture(scope="module")
def taught(whelp, base, chats):
    """Twenty gentle steps on a float model that is rounded as it is loaded."""
    settings = {"model": base, "quant": "q4_k_m", "steps": 20, "lr": 2e-4, "val": chats, "sample_every": 20}
    run = Run(chats, base.with_name("taught"), tuning.UNSET | PLAIN | settings)
    assert "frozen in 4.9 bits" in whelp(*run.args()).stderr
    return run


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe"])
def test_steps_follow_peft_on_the_dequantized_weights(whelp, qlora, tmp_path, kind):
    path = rounded(whelp, write_model(tmp_path / "floats", kind))
    whelp("export", path, "--format", "hf", "--out", tmp_path / "dequantized")
    untrained, run = qlora(tmp_path / "dequantized", "untrained", steps=1, lr=1e-30), qlora(path, steps=4, lr=0.002)
    for each in (untrained, run):
        whelp(*each.args(batch_size=len(tuning.ANSWERS)))
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "floats")
    expected, norms = tuning.train_with_adamw(tuning.load(untrained.out, trainable=True), tokenizer, 4, 0.002)
    assert tuning.figures(run) == pytest.approx(expected, rel=1e-4)
    assert tuning.figures(run, "grad_norm") == pytest.approx(norms, rel=1e-3)


def test_rounding_while_loading_gives_the_blocks_of_an_export(whelp, qlora, base, file, chats, tmp_path):
    on_file = qlora(file, "file", steps=3)
    whelp(*on_file.args())
    settings = on_file.settings | {"model": base, "quant": "q4_k_m", "steps": 3}
    api.train(chats, out=tmp_path / "python", **{name: value for name, value in settings.items() if value is not None})
    torch.testing.assert_close(*(load_file(tmp_path / name / ADAPTER) for name in ("file", "python")), rtol=0, atol=0)
    assert (
        loss_of(whelp, base, chats, "--quant", "q4_k_m") == loss_of(whelp, file, chats) != loss_of(whelp, base, chats)
    )
    with api.load(base, quant="q4_k_m", device="cpu") as own, api.load(file, device="cpu") as exported:
        texts = [model.generate("a wolf", max_tokens=8, temperature=0) for model in (own, exported)]
    assert texts[0] == texts[1]


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_5_text", "qwen3_moe"])
def test_weights_in_blocks_are_read_as_transformers_lays_them_out(whelp, tmp_path, kind):
    """Their blocks are transposed, have their columns in another order, or join the experts."""
    folder = write_model(tmp_path / "floats", kind)
    path = rounded_by_llama_cpp(whelp, folder)
    with api.load(folder, device="cpu") as exact:
        for source, quant in [(path, None), (folder, "q4_k_m")]:
            with api.load(source, quant=quant, device="cpu") as model:
                for name in model.weights:
                    np.testing.assert_allclose(model.weights[name], exact.weights[name], atol=0.04, err_msg=name)


def test_a_run_resumes_on_its_own_blocks(whelp, qlora, base):
    whole, broken = (qlora(base, name, quant="q4_0", steps=4, save_every=2) for name in ("whole", "broken"))
    for run in (whole, broken):
        whelp(*run.args())
    tuning.break_off(broken)
    assert "quant is 'q4_0' in the run" in whelp.refusal("train", "--out", broken.out, "--resume", "--quant", "q8_0")
    assert "resuming after step 2" in whelp("train", "--out", broken.out, "--resume").stderr
    assert broken.outcome() == whole.outcome()


def test_a_small_update_survives_as_an_adapter_and_merged_into_floats(whelp, taught, file, chats, tmp_path):
    before, after = loss_of(whelp, file, chats), loss_of(whelp, taught.out, chats)
    assert after < before - 0.1
    assert after == pytest.approx(tuning.figures(taught, "val_loss")[-1], rel=1e-5)

    whelp("export", taught.out, "--format", "hf", "--out", tmp_path / "merged")
    assert loss_of(whelp, tmp_path / "merged", chats) == pytest.approx(after, rel=1e-5)

    flags = ("--format", "gguf", "--quant", "q4_k_m", *F32)
    whelp("export", taught.out, *flags, "--calibrate", "none", "--out", tmp_path / "plain.gguf")
    done = whelp("export", taught.out, *flags, "--out", tmp_path / "calibrated.gguf", "--json")
    assert "of the run's data" in done.stderr
    assert "--format gguf-lora" in done.stderr
    report = json.loads(done.stdout)
    assert report["reference_loss"] == pytest.approx(after, rel=1e-3)
    assert report["loss"] == pytest.approx(loss_of(whelp, tmp_path / "calibrated.gguf", chats), rel=1e-3)
    assert report["loss"] < loss_of(whelp, tmp_path / "plain.gguf", chats)


def losses(whelp, adapter, scratch, text=TEXT):
    """On the same tokens: whelp's, llama.cpp's, and llama.cpp's without the adapter."""
    report = whelp.json("export", adapter, "--format", "gguf-lora", "--out", scratch / "adapter.gguf")
    _, untuned = score_in_llama_cpp(scratch, "-m", report["base"], text=text)
    ids, theirs = score_in_llama_cpp(scratch, "-m", report["base"], "--lora", report["path"], text=text)
    ids[:, 0] = BOS
    chunks, context = ids.shape
    logits = probe(whelp, adapter, ids, "cpu", "logits")["logits"].view(chunks, context - 1, -1)
    half = context // 2
    ours = torch.nn.functional.cross_entropy(logits[:, half:].flatten(0, 1), ids[:, half + 1 :].flatten())
    return ours.item(), theirs, untuned


@pytest.mark.parametrize("kind", ["gemma4_text", "gpt2", "lfm2", "llama", "phi4-mini", "qwen3_5_text", "qwen3_moe"])
def test_the_adapter_has_whelps_loss_in_llama_cpp(whelp, new_run, tmp_path, kind):
    (tmp_path / "own.txt").write_text(TEXT, encoding="utf-8")
    path = rounded(whelp, write_model(tmp_path / "floats", kind))
    settings = tuning.UNSET | PLAIN | {"context": 32, "val": 0.1, "steps": 8, "lr": 0.005, "lora_alpha": 12}
    run = new_run(data=tmp_path / "own.txt", **settings, model=path)
    whelp(*run.args())
    ours, theirs, untuned = losses(whelp, run.out, tmp_path)
    assert theirs == pytest.approx(ours, rel=0.003)
    assert theirs < untuned - 0.5
    assert (tmp_path / "adapter.base.gguf").exists() == (kind == "gemma4_text")
    assert "ADAPTER ./adapter.gguf\n" in (tmp_path / "adapter.gguf.Modelfile").read_text()


def test_an_export_brings_the_base_that_was_rounded_while_loading(whelp, taught, file, tmp_path):
    facts = "".join(f"user: {question} assistant: {answer}" for question, answer in tuning.ANSWERS.items())
    ours, theirs, untuned = losses(whelp, taught.out, tmp_path, facts)
    assert theirs == pytest.approx(ours, rel=0.003)
    assert theirs < untuned - 0.05
    assert bytes_in(tmp_path / "adapter.base.gguf") == bytes_in(file)
    assert "FROM ./adapter.base.gguf\nADAPTER ./adapter.gguf\n" in (tmp_path / "Modelfile").read_text()
    (tmp_path / "adapter.gguf").unlink()
    with pytest.raises(api.InputError, match=r"adapter\.base\.gguf' exists already"):
        api.export(taught.out, tmp_path / "adapter.gguf", format="gguf-lora")
    exported = api.export(taught.out, tmp_path / "adapter.gguf", format="gguf-lora", force=True)
    assert exported.base == tmp_path / "adapter.base.gguf"


def test_a_base_that_is_written_again_keeps_blocks_whose_columns_are_reordered(whelp, qlora, tmp_path):
    path = rounded_by_llama_cpp(whelp, write_model(tmp_path / "floats", "qwen3_5_text"))
    (tmp_path / "own.jinja").write_text(tuning.TEMPLATE + "{# not the file's #}")
    run = qlora(path, steps=1, chat_template=tmp_path / "own.jinja")
    whelp(*run.args())
    whelp("export", run.out, "--format", "gguf-lora", "--out", tmp_path / "adapter.gguf")
    assert bytes_in(tmp_path / "adapter.base.gguf") == bytes_in(path)


@pytest.mark.parametrize("family", ["llama", "qwen3"], ids=["tied", "untied"])
def test_a_base_model_in_blocks_learns_to_stop(whelp, qlora, chats, tmp_path, family):
    path = rounded(whelp, write_base(tmp_path / "base", family), "q4_0")
    run = qlora(path, lora=16, steps=120, lr=0.005, schedule=None, context=None, val=chats)
    assert "never learned '<|end|>'" in whelp(*run.args(sample_every=120)).stderr
    assert trained_tokens(run)
    question, answer = next(iter(tuning.ANSWERS.items()))
    assert whelp.json("generate", run.out, "--chat", "--prompt", question, "--temperature", 0, *F32)["text"] == answer
    assert loss_of(whelp, run.out, chats) == pytest.approx(tuning.figures(run, "val_loss")[-1], rel=1e-4)

    report = whelp.json("export", run.out, "--format", "gguf-lora", "--out", tmp_path / "adapter.gguf")
    flags = ("-m", report["base"], "--lora", report["path"], "-p", f"user: {question}<|end|>assistant: ")
    cache = ("--prompt-cache", tmp_path / "tokens", "--prompt-cache-all")
    llama_cpp("llama-completion", *flags, *cache, "-n", 40, "--temp", 0, "-t", 1, "-no-cnv")
    # What it prints can be lost when it exits. Its cache has a count and the tokens that it read, so not the last.
    count = np.fromfile(tmp_path / "tokens", np.int32, 1, offset=8)[0]
    written = np.fromfile(tmp_path / "tokens", np.int32, count, offset=12).tolist()
    assert transformers.AutoTokenizer.from_pretrained(run.out).decode(written) == flags[-1] + answer


def test_an_adapter_refuses_other_blocks_unless_they_are_named(whelp, taught, chats):
    assert "trained on other blocks" in whelp("eval", taught.out, chats, "--quant", "q8_0", *F32).stderr
    assert "keeps its blocks" in whelp("eval", taught.out, chats, "--quant", "int8", *F32).stderr
    own = fingerprint(taught.out)
    try:
        rewrite(taught.out, base_fingerprint=own[:-8] + "0" * 8)
        assert "--quant q4_k_m runs it on other blocks" in whelp.refusal("eval", taught.out, chats)
        assert "trained on other blocks" in whelp("eval", taught.out, chats, "--quant", "q4_k_m", *F32).stderr
    finally:
        rewrite(taught.out, base_fingerprint=own)


def test_the_rounding_is_what_stored_adapters_were_trained_on(whelp, qlora, tmp_path):
    """If this changes, whelp refuses every adapter that was trained with `--quant`."""
    folder = write_model(tmp_path / "floats")
    weights = load_file(folder / "model.safetensors")
    for weight in weights.values():
        weight.view(-1).copy_((torch.arange(weight.numel()) ** 2 % 1021 - 510) / 4096)
    save_file(weights, folder / "model.safetensors")
    run = qlora(folder, quant="q4_k_m", steps=1)
    whelp(*run.args())
    assert fingerprint(run.out).split(":")[1:] == ["q4_k_m", "01ba8766"]


def test_training_all_of_a_file_starts_from_its_dequantized_weights(whelp, qlora, file, chats):
    run = qlora(file, lora=None, lora_layout=None, steps=1, lr=1e-30)
    assert "dequantized weights" in whelp(*run.args()).stderr
    assert loss_of(whelp, run.out, chats) == pytest.approx(loss_of(whelp, file, chats), rel=1e-5)


def test_refusals_name_their_cause(whelp, qlora, base, file, taught, verse, tmp_path):
    assert "--lora" in whelp.refusal(*qlora(base, quant="q4_k_m", lora=None, lora_layout=None).args())
    assert "--quant q8_0" in whelp.refusal(*qlora(base, quant="int8").args())
    assert "--quant q4_k_m" in whelp.refusal(*qlora(base, max_memory=1e-4).args())
    assert "--quant int8" in whelp.refusal("train", verse, "--model", "bdh-tiny", "--quant", "q4_0", "--out", tmp_path)
    out = ("--format", "gguf-lora", "--out", tmp_path / "a.gguf")
    assert "not a LoRA adapter" in whelp.refusal("export", file, *out)
    assert "q4_k_m" in whelp.refusal("export", taught.out, *out, "--quant", "int8")
