"""`whelp train`: what it learns, writes and refuses."""

import json
import math
import re
import tomllib
from xml.etree import ElementTree

import pytest


def settings_of(run):
    return tomllib.loads((run.out / "run.toml").read_text(encoding="utf-8"))


def evaluated(whelp, run, text):
    """With the kernels of the run's own validation: in bf16, others round differently."""
    flags = ("--device", run.settings["device"], f"--deterministic={str(run.settings['deterministic']).lower()}")
    return whelp.json("eval", run.out, text, *flags, "--batch-size", 4)


def test_learns_and_keeps_the_best_model(whelp, new_run, verse, tmp_path):
    run = new_run(steps=130, eval_every=50, save_every=40)
    result = whelp.json(*run.args())
    steps, validations = run.metrics("loss"), run.metrics("val_loss")

    assert list(result) == ["steps", "train_loss", "best_val_loss", "tokens_per_s", "best_val_perplexity"]
    assert result["best_val_perplexity"] == pytest.approx(math.exp(result["best_val_loss"]))
    assert [record["step"] for record in steps] == list(range(1, 131))
    assert [record["step"] for record in validations] == [50, 100, 130]
    assert result["steps"] == 130
    assert result["train_loss"] == pytest.approx(steps[-1]["loss"])
    assert result["best_val_loss"] == pytest.approx(min(record["val_loss"] for record in validations))
    assert result["tokens_per_s"] > 0
    text = verse.read_text(encoding="utf-8")
    assert steps[0]["loss"] == pytest.approx(math.log(len(set(text))), abs=0.1)
    assert result["best_val_loss"] < steps[0]["loss"] / 2

    (events,) = run.out.glob("events.out.tfevents.*.whelp")
    assert set(run.files()) == {
        *("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"),
        *("run.toml", "metrics.jsonl", "loss.svg", events.name),
        *("checkpoints/step-00000120.safetensors", "checkpoints/step-00000130.safetensors"),
    }
    assert ElementTree.parse(run.out / "loss.svg").getroot().tag.endswith("svg")

    held_out = tmp_path / "held-out.txt"
    held_out.write_text(text[len(text) * 9 // 10 :], encoding="utf-8")
    scored = evaluated(whelp, run, held_out)
    assert scored["loss"] == pytest.approx(result["best_val_loss"], rel=1e-4)


def test_flags_override_the_config_which_overrides_the_preset(whelp, verse, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('model = "gpt2-char"\nbatch-size = 3\ngrad_accum = 5\ncontext = 8\n')
    plan = whelp.json("train", verse, "--config", config, "--grad_accum", 2, "--dry-run")
    assert (plan["steps"], plan["batch_size"], plan["grad_accum"], plan["context"]) == (5000, 3, 2, 8)


def test_run_toml_as_config_repeats_the_run(whelp, new_run, tmp_path):
    first = new_run("first", dropout=0.1, seed=7, sample_prompt='a "b" \\ \n\x1b é')
    whelp(*first.args())
    assert settings_of(first)["sample_prompt"] == 'a "b" \\ \n\x1b é'
    second = new_run("second")
    whelp("train", "--config", first.out / "run.toml", "--out", second.out)
    assert second.outcome() == first.outcome()


def test_accumulation_changes_nothing_but_rounding(whelp, new_run):
    whole, parts = new_run("whole", batch_size=4), new_run("parts", batch_size=1, grad_accum=4)
    for run in (whole, parts):
        whelp(*run.args(precision="f32", steps=8))
    for key in ("loss", "grad_norm"):
        assert [r[key] for r in parts.metrics(key)] == pytest.approx([r[key] for r in whole.metrics(key)], rel=1e-3)


def test_epochs_become_steps(whelp, new_run):
    plan = whelp.json(*new_run().args(steps=None, epochs=2.5, dry_run=True))
    assert plan["steps"] == math.ceil(2.5 * plan["train_tokens"] / (4 * 16))


def test_a_preset_is_chosen_aloud(whelp, verse):
    done = whelp("train", verse, "--device", "cpu", "--dry-run")
    assert "gpt2-tiny suits" in done.stderr


def test_a_preset_comes_before_a_folder_or_a_trained_model_of_its_name(whelp, verse, tmp_path):
    assert (
        "the trained model is" in whelp("train", verse, "--model", "smollm2-135m", "--context", 8, "--dry-run").stderr
    )
    (tmp_path / "llama-tiny").mkdir()
    assert "--model ./llama-tiny" in whelp("train", verse, "--model", "llama-tiny", "--dry-run", cwd=tmp_path).stderr


def test_a_llama_learns_from_scratch_with_a_vocabulary_of_its_own(whelp, new_run):
    run = new_run(model="llama-tiny", key_heads=1, tokenizer="bpe:270", steps=60)
    assert whelp.json(*run.args())["best_val_loss"] < math.log(270) / 2
    config = json.loads(run.files()["config.json"])
    sizes = ("model_type", "vocab_size", "num_key_value_heads", "intermediate_size")
    assert [config[name] for name in sizes] == ["llama", 270, 1, 128]
    whelp(*run.args(resume=True, steps=61))


def test_rows_are_packed_unless_a_state_is_carried(whelp, new_run, tmp_path):
    rows = tmp_path / "rows.txt"
    rows.write_text("".join(json.dumps({"prompt": f"{n}+1=", "completion": str(n + 1)}) + "\n" for n in range(200)))
    run = new_run(data=rows, model="bdh-tiny", neurons=16, context=32, format="json", steps=2)
    assert "padding" not in whelp.json(*run.args(dry_run=True, format=None))
    packed, apart = (whelp.json(*run.args(dry_run=True), f"--pack={on}")["padding"] for on in ("true", "false"))
    assert packed < 0.3 < 0.7 < apart
    assert "--pack=false" in whelp.refusal(*run.args(carry_state=True, chunk=8))
    whelp(*run.args(carry_state=True, chunk=8), "--pack=false")


def test_dry_run_counts_and_writes_nothing(whelp, new_run):
    run = new_run(precision="f32")
    plan = whelp.json(*run.args(dry_run=True))
    width, memory = 32, plan["memory_bytes"]
    assert plan["parameters"] == (plan["vocabulary"] + 16) * width + 12 * width**2 + 13 * width + 2 * width
    assert memory["gradients"] == memory["weights"] >= 4 * plan["parameters"]
    assert memory["optimizer"] >= 2 * memory["weights"]
    assert memory["total"] == sum(memory[kind] for kind in ("weights", "gradients", "optimizer", "activations"))
    assert f"{plan['parameters']:,} parameters" in whelp(*run.args(dry_run=True)).stdout
    assert not run.out.exists()


def test_the_micro_batch_shrinks_to_fit(whelp, new_run):
    roomy = new_run("roomy", batch_size=63, steps=4, precision="f32")
    tight = new_run("tight", **roomy.settings)
    most, least = (whelp.json(*roomy.args(batch_size=n, dry_run=True))["memory_bytes"]["total"] for n in (63, 1))
    budget = (least + (most - least) / 3) / 2**30

    plan = whelp.json(*tight.args(max_memory=budget, dry_run=True))
    assert plan["memory_bytes"]["total"] <= budget * 2**30
    assert 1 < plan["batch_size"] < 63 <= plan["batch_size"] * plan["grad_accum"]
    assert f"{plan['grad_accum']} batches of {plan['batch_size']}" in whelp(*tight.args(max_memory=budget)).stderr
    whelp(*roomy.args())
    assert [r["loss"] for r in tight.metrics("loss")] == pytest.approx([r["loss"] for r in roomy.metrics("loss")], 1e-3)


def test_a_model_that_cannot_fit_is_refused_with_figures(whelp, new_run):
    run = new_run()
    assert re.search(r"needs [\d.]+ MiB \(weights .* has 0.10 MiB", whelp.refusal(*run.args(max_memory=0.0001)))
    assert not run.out.exists()


def test_patience_stops_a_run_that_overfits(whelp, new_run, tmp_path):
    unlike = tmp_path / "unlike.txt"
    unlike.write_text("XYZ" * 50)
    run = new_run(steps=500, eval_every=10, patience=2, val=unlike)
    result = whelp.json(*run.args())
    validations = run.metrics("val_loss")
    assert [record["best"] for record in validations[-3:]] == [True, False, False]
    assert result["steps"] == validations[-1]["step"] < 500
    scored = evaluated(whelp, run, unlike)
    assert scored["loss"] == pytest.approx(validations[-3]["val_loss"], rel=1e-4)
    assert whelp.json(*run.args(resume=True))["steps"] == result["steps"]


def test_eval_tokens_limits_the_validation(whelp, new_run, verse, tmp_path):
    run = new_run(val=verse, eval_tokens=99)
    assert "scores the first 99" in whelp(*run.args()).stderr
    start = tmp_path / "start.txt"
    start.write_text(verse.read_text(encoding="utf-8")[:100], encoding="utf-8")
    scored = evaluated(whelp, run, start)
    assert scored["loss"] == pytest.approx(run.metrics("val_loss")[0]["val_loss"], rel=1e-4)


def test_samples_appear_and_do_not_change_the_training(whelp, new_run):
    quiet, sampled = new_run("quiet"), new_run("sampled", sample_every=8, sample_prompt="the wolf", sample_tokens=30)
    whelp(*quiet.args())
    assert re.findall(r"step +(\d+)/20  sample\n\n    the wolf", whelp(*sampled.args()).stderr) == ["8", "16", "20"]
    assert sampled.metrics() == quiet.metrics()


def test_divergence_stops_the_run_and_spares_what_was_good(whelp, new_run):
    # Decay multiplies the weights by about -1000 each step, so they overflow after a few.
    run = new_run(steps=200, lr=0.001, weight_decay=1e6, warmup=0, eval_every=1, save_every=1, sample_every=1)
    done = whelp(*run.args(json=True), status=1)
    assert done.stdout == ""
    assert "diverged" in done.stderr
    assert "--lr" in done.stderr

    steps = run.metrics("skipped")
    good = [record["step"] for record in steps if not record["skipped"]]
    assert 20 <= len(steps) - len(good) <= 21
    assert run.checkpoints()
    assert all(int(path.stem.removeprefix("step-")) in good for path in run.checkpoints())
    assert whelp.json("eval", run.out, run.data, "--device", run.settings["device"])["loss"] is not None


def test_a_short_run_that_ends_diverged_fails(whelp, new_run):
    run = new_run(steps=3, lr=1e30, warmup=0)
    message = whelp(*run.args(precision="f32"), status=1).stderr
    assert "diverged" in message
    assert "No model was saved" in message
    assert "--precision" not in message
    assert not (run.out / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 0}, "steps must be a whole number from 1"),
        ({"steps": 1.5}, "--steps takes a whole number"),
        ({"steps": 10**30}, "out of range"),
        ({"lr": "nan"}, "--lr takes a finite number"),
        ({"lr": -1}, "lr must be a number above 0"),
        ({"dropout": 1}, "dropout must be"),
        ({"heads": 5}, "width (32) must be a multiple of heads (5)"),
        ({"epochs": 1}, "steps or epochs, not both"),
        ({"optimizer": "adam"}, "optimizer must be adamw or sgd or adagrad or lamb or muon"),
        ({"optimizer": "sgd", "nesterov": True, "dampening": 0.1}, "nesterov needs a momentum above 0 and no damp"),
        ({"optimizer": "muon", "ns_steps": 0}, "ns-steps must be a whole number from 1 to 99"),
        ({"epsilon": 0}, "epsilon must be"),
        ({"loss_scale": 0.5}, "loss-scale must be a number of at least 1 and at most 16777216"),
        ({"loss_scale_interval": 0}, "loss-scale-interval must be"),
        ({"model": "gpt2-tinny"}, "gpt2-124m, gpt2-char, gpt2-tiny, llama-char, llama-tiny, smollm2-135m"),
        ({"model": "./missing"}, "is not a preset or a folder"),
        ({"lora": 4}, "a preset starts from random weights"),
        ({"lora": 4, "model": "bdh-tiny"}, "a BDH, which takes no lora"),
        ({"tokenizer": "bpe:100"}, "bpe:N with N from 257"),
        ({"format": "xml"}, "format must be auto or text"),
        ({"val": 1}, "val must be a fraction"),
        ({"val": "missing.txt"}, "missing.txt"),
        ({"context": 4000}, "the validation split has"),
        ({"device": "tpu"}, "unknown device"),
        ({"precision": "f8"}, "no precision"),
        ({"encoding": "ebcdic"}, "ebcdic"),
        ({"config": "missing.toml"}, "missing.toml"),
        ({"sample_prompt": "ß", "sample_every": 5}, "sample_prompt"),
        ({"stepz": 1}, "--stepz"),
    ],
)
def test_bad_input_is_refused_and_leaves_no_folder(whelp, new_run, changes, message):
    run = new_run()
    assert message in whelp.refusal(*run.args(**changes))
    assert not run.out.exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [("notes.txt", "is not empty"), ("config.json", "holds a model"), ("adapter_config.json", "holds a model")],
)
@pytest.mark.parametrize("resume", [False, True])
def test_an_out_that_holds_anything_is_refused(whelp, new_run, name, message, resume):
    run = new_run()
    run.out.mkdir()
    (run.out / name).write_text("mine")
    assert message in whelp.refusal(*run.args(resume=resume))
    assert run.files() == {name: b"mine"}


def test_a_fresh_volume_serves_as_out(whelp, new_run):
    run = new_run()
    (run.out / "lost+found").mkdir(parents=True)
    (run.out / ".gitkeep").write_text("mine")
    whelp(*run.args())
    assert run.files()[".gitkeep"] == b"mine"


def test_validating_on_training_text_is_told(whelp, new_run, verse, tmp_path):
    def notices(data, val):
        return whelp(*new_run(data=data, val=val).args(dry_run=True)).stderr

    for name in ("plays", "plays-2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_bytes(verse.read_bytes())
    assert "both trained and validated" in notices(verse, verse)
    assert "both trained and validated" in notices(tmp_path / "plays" / "a.txt", tmp_path / "plays")
    assert "both trained and validated" not in notices(tmp_path / "plays-2", tmp_path / "plays")
    assert "both trained and validated" not in notices(tmp_path, tmp_path / "plays")


def test_standard_input_is_read_once_and_a_config_may_name_it(whelp, new_run, verse, tmp_path):
    text = verse.read_text(encoding="utf-8")
    assert "only once" in whelp.refusal(*new_run(data="-", val="-").args(), input=text)
    (tmp_path / "config.toml").write_text('data = "-"')
    plan = whelp.json("train", "--config", tmp_path / "config.toml", "--dry-run", input=text)
    assert plan["train_tokens"] + plan["val_tokens"] == len(text)


def test_a_run_shorter_than_its_warm_up_is_told(whelp, new_run):
    assert "never reaches --lr" in whelp(*new_run().args(warmup=21, dry_run=True)).stderr
    assert "never reaches --lr" not in whelp(*new_run().args(warmup=20, dry_run=True)).stderr


def test_an_out_that_holds_a_run_or_is_a_file_is_refused(whelp, new_run):
    run = new_run()
    whelp(*run.args())
    before = run.files()
    assert "--resume" in whelp.refusal(*run.args())
    assert "not a folder" in whelp.refusal(*new_run("run/run.toml").args())
    assert "cannot create" in whelp.refusal(*new_run("run/run.toml/below").args())
    assert run.files() == before


def test_two_processes_cannot_share_an_out(whelp, start, new_run):
    run = new_run(steps=10**8, eval_every=10**8, save_every=0)
    first = start(*run.args())
    run.wait_for_step(1, first)
    for resume in (False, True):
        assert "another process" in whelp.refusal(*run.args(resume=resume))
    assert first.poll() is None
