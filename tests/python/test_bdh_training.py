"""Training BDH, and starting from a trained model, from the command line."""

import json
import math
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

# The heads need not divide the width.
BDH = {"model": "bdh-tiny", "layers": 2, "heads": 3, "width": 16, "neurons": 24, "eval_tokens": 500}
CARRIED = {"carry_state": True, "chunk": 4}
NO_SIZES = dict.fromkeys(["layers", "heads", "width", "context"])


@pytest.fixture
def bdh_run(new_run):
    return lambda name="run", **settings: new_run(name, **BDH | settings)


@pytest.fixture
def trained(whelp, bdh_run):
    run = bdh_run("trained", steps=30)
    whelp(*run.args())
    return run


@pytest.fixture
def run_from(new_run):
    return lambda model, name="next", **settings: new_run(
        name, model=model, **NO_SIZES | {"eval_tokens": 500} | settings
    )


def config_of(run):
    return json.loads((run.out / "config.json").read_text())


def losses(run, key="loss"):
    return [line[key] for line in run.metrics(key)]


def test_the_presets_and_the_summary(whelp, verse):
    def plan(*flags):
        return whelp.json("train", verse, "--dry-run", "--device", "reference", *flags)

    tiny = plan("--architecture", "bdh")
    assert [tiny[key] for key in ("model", "parameters", "vocabulary", "steps")] == ["bdh-tiny", 425_984, 256, 1000]
    assert not {"quant", "chunk"} & tiny.keys()
    large = plan("--model", "bdh-25m", "--quant", "ternary", "--carry-state", "--batch-size", 1)
    assert (large["quant"], large["context"], large["chunk"]) == ("ternary weights, int8 activations", 512, 256)


def test_learns_samples_and_reports_the_neurons_that_fire(whelp, bdh_run, verse):
    run = bdh_run(steps=40, sample_every=40, sample_tokens=40, eval_tokens=0)
    done = whelp(*run.args())
    assert losses(run)[0] == pytest.approx(math.log(256), abs=0.1)
    assert losses(run, "val_loss")[-1] < 3
    assert "step 40/40  sample" in done.stderr
    assert "BDH: 3 x 24 neurons, 2 layers" in (run.out / "loss.svg").read_text()

    events = EventAccumulator(str(run.out)).Reload()
    for key in ("fired/0", "fired/1"):
        shares = losses(run, key)
        assert len(shares) == 40
        assert shares[0] == pytest.approx(0.5, abs=0.1)
        assert [event.value for event in events.Scalars(key)] == pytest.approx(shares)
    assert not run.metrics("fired/2")


def test_each_matrix_has_its_format(whelp, bdh_run):
    run = bdh_run(quant="binary", quant_encoder_v="float", quant_decoder="int8", quant_activations="unsigned")
    done = whelp(*run.args(master_gradient=True))
    assert "binary encoder, float encoder_v, int8 decoder" in done.stderr
    assert config_of(run)["quantization"] == {
        "encoder": {"weights": "binary", "inputs": "int8"},
        "encoder_v": {"weights": "float"},
        "decoder": {"weights": "int8", "inputs": "unsigned"},
    }
    assert losses(run)[-1] < 4


def test_a_low_bit_sample_comes_from_the_latest_weights(whelp, bdh_run):
    run = bdh_run(quant="ternary", steps=30, sample_every=10, sample_tokens=40, sample_prompt="the ")
    log = whelp(*run.args()).stderr
    device = ("--device", run.settings["device"])
    text = whelp.json("generate", run.out, "--prompt", "the ", "--max-tokens", 40, "--seed", 1, *device)["text"]
    letters = [[c for c in part if c.isascii() and c.isalpha()] for part in ("the " + text, log.split("sample\n")[-1])]
    assert letters[0] == letters[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "gpt2-tiny", "heads": 2}, "neurons is for BDH"),
        ({"model": None, "heads": 2, "neurons": None, "quant": "int8"}, "quant is for BDH"),
        ({"model": None, "heads": 2, "neurons": None, "carry_state": True}, "carry_state is for BDH"),
        ({"architecture": "gpt2"}, "architecture is bdh in the preset bdh-tiny"),
        ({"neurons": 25}, "neurons must be even"),
        ({"quant": "int2"}, "ternary or binary"),
        ({"quant": "ternary", "precision": "fp8"}, "quant and precision fp8"),
        ({"quant_activations": "int4"}, "quant_activations does nothing without low-bit"),
        ({"master_gradient": True}, "master_gradient does nothing"),
        ({"quant_encoder": "int8", "quant_activations": "unsigned"}, "the decoder is float"),
        ({"state": "int8"}, "state does nothing without --carry-state"),
        ({"chunk": 4}, "chunk does nothing without --carry-state"),
        ({"carry_state": True, "chunk": 5}, "context (16) must be a multiple of chunk (5)"),
    ],
)
def test_what_does_not_apply_is_refused_by_name(whelp, bdh_run, settings, message):
    run = bdh_run(**settings)
    assert message in whelp.refusal(*run.args())
    assert not run.out.exists()


def test_chunks_train_and_validate_on_the_whole_context(whelp, bdh_run, trained, run_from):
    still = {"steps": 1, "lr": 1e-12, "dropout": 0, "precision": "f32"}
    whole, chunked = run_from(trained.out, "whole", **still), run_from(trained.out, "chunked", **still, **CARRIED)
    whelp(*whole.args())
    assert "in chunks of 4" in whelp(*chunked.args(batch_size=2, grad_accum=2, recompute=True)).stderr
    for key in ("loss", "val_loss"):
        assert losses(chunked, key) == pytest.approx(losses(whole, key), rel=1e-5)
    assert "is one chunk" in whelp(*bdh_run(carry_state=True).args(dry_run=True)).stderr


def test_carrying_the_state_fixes_the_memory_and_still_fits_batches(whelp, bdh_run):
    def plan(**settings):
        return whelp.json(*bdh_run(**CARRIED, sample_every=10).args(dry_run=True, **settings))

    need = plan(context=128)["memory_bytes"]["total"]
    assert plan(context=1024)["memory_bytes"]["total"] == need
    roomy = plan(batch_size=64)
    halfway = (plan(batch_size=1)["memory_bytes"]["total"] + roomy["memory_bytes"]["total"]) / 2
    fitted = plan(batch_size=64, max_memory=halfway / 2**30)
    assert (roomy["grad_accum"], fitted["chunk"]) == (1, 4)
    assert fitted["grad_accum"] > 1


@pytest.mark.parametrize("settings", [{}, {"quant": "ternary", "state": "int8", "grad_accum": 2, **CARRIED}])
def test_a_resumed_run_has_the_bytes_of_an_unbroken_one(whelp, bdh_run, settings):
    whole, run = (bdh_run(name, steps=12, eval_every=4, save_every=4, **settings) for name in ("whole", "run"))
    whelp(*whole.args())
    whelp(*run.args(steps=8))
    assert "quant is" in whelp.refusal(*run.args(resume=True, quant="binary"))
    whelp("train", "--out", run.out, "--resume", "--steps", 12)
    assert run.outcome() == whole.outcome()


def test_low_bit_training_starts_from_a_float_model(whelp, trained, run_from):
    before = trained.files()
    ternary = run_from(trained.out, quant="ternary", quant_activations="int4", context=32, steps=2)
    assert "come from bdh-tiny" in whelp(*ternary.args()).stderr
    assert losses(ternary)[0] < losses(trained)[0] - 1.5
    assert (config_of(ternary)["n_neuron"], config_of(ternary)["n_positions"]) == (24, 32)
    assert trained.files() == before

    def formats(**settings):
        return whelp.json(*run_from(ternary.out, "third").args(dry_run=True, **settings)).get("quant")

    assert formats() == "ternary weights, int4 activations"
    assert formats(quant="binary") == "binary weights, int8 activations"
    assert formats(quant="float") is None


def test_gpt2_keeps_its_weights_tokenizer_and_positions(whelp, new_run, run_from, tmp_path):
    first = new_run("first")
    whelp(*first.args())
    fewer_letters, other_letters = tmp_path / "fewer.txt", tmp_path / "other.txt"
    fewer_letters.write_text("the wolf runs\n" * 100)
    other_letters.write_text("the zebra runs\n" * 100)
    second = run_from(first.out, data=fewer_letters, context=8, steps=1, lr=1e-30)
    whelp(*second.args())
    for name in ("tokenizer.json", "config.json"):
        assert second.files()[name] == first.files()[name]
    scores = [whelp.json("eval", run.out, fewer_letters, "--device", "reference") for run in (first, second)]
    assert scores[0]["loss"] == pytest.approx(scores[1]["loss"], abs=1e-6)

    assert "'z'" in whelp.refusal(*run_from(first.out, "third", data=other_letters).args())
    assert "positions for only 16" in whelp.refusal(*run_from(first.out, "third", context=17).args())
    assert "quant is for BDH" in whelp.refusal(*run_from(first.out, "third", quant="int8").args())


def test_a_start_that_cannot_be_is_refused(whelp, trained, run_from, tmp_path):
    before = trained.files()
    for name, value, own in [("neurons", 26, "24"), ("layers", 3, "2"), ("tokenizer", "char", "'byte'")]:
        assert f"{name} is {own} in the model" in whelp.refusal(*run_from(trained.out, **{name: value}).args())
    onto_itself = run_from(trained.out / ".." / "trained", "trained")
    assert "both --model and --out" in whelp.refusal(*onto_itself.args(dry_run=True))
    for resume in (False, True):
        assert "another --out" in whelp.refusal(*onto_itself.args(resume=resume))
    assert trained.files() == before

    low_bit = run_from(trained.out, "low", quant="ternary", steps=1)
    whelp(*low_bit.args())
    whelp("export", low_bit.out, "--format", "packed", "--out", tmp_path / "packed")
    assert "is packed" in whelp.refusal(*run_from(tmp_path / "packed").args())
    assert not (tmp_path / "next").exists()


def test_resuming_needs_the_first_model_only_until_a_checkpoint(whelp, trained, run_from, tmp_path):
    settings = {"quant": "ternary", "steps": 8, "eval_every": 8, "save_every": 4}
    whole, early, late = (run_from(trained.out, name, **settings) for name in ("whole", "early", "late"))
    for run in (whole, early, late):
        whelp(*run.args())
    # As if killed before the first validation: one before its first checkpoint, and one after.
    for run, lost in [(early, early.checkpoints()), (late, late.checkpoints()[1:])]:
        for path in [*lost, run.out / "model.safetensors"]:
            path.unlink()

    moved = trained.out.rename(tmp_path / "moved")
    assert "not a preset or a folder" in whelp.refusal(*early.args(resume=True))
    whelp(*early.args(resume=True, model=moved))
    assert early.outcome() | {"run.toml": ""} == whole.outcome() | {"run.toml": ""}
    shutil.rmtree(moved)
    whelp(*late.args(resume=True))
    assert late.outcome() == whole.outcome()
    whelp("train", "--out", late.out, "--resume", "--steps", 9)
