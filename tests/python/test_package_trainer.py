"""whelp.Trainer: a run that its caller steps."""

import gc
import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import whelp
from conftest import DEVICE, TINY, Run
from safetensors.numpy import load_file
from test_stopping import write_base
from tuning import write_chats

SETTINGS = {**TINY, "eval_every": 6, "sample_every": 0, "device": DEVICE, "deterministic": True, "progress": False}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def open_trainer(verse):
    return lambda out="run", **options: whelp.Trainer(verse, out=out, **SETTINGS | options)


def folder(name):
    return Run(None, Path(name), {})


def saved_steps(name="run"):
    return [int(path.stem.removeprefix("step-")) for path in folder(name).checkpoints()]


def test_stepping_gives_the_run_of_train_across_a_break_and_an_exception(verse, open_trainer):
    expected = whelp.train(verse, out="whole", dropout=0.1, **SETTINGS)
    steps = []
    with open_trainer(dropout=0.1) as trainer:
        for step in trainer:
            steps.append(step)
            trainer.generate("the", max_tokens=2)
            if step.step == 7:
                break
    assert (trainer.finish().interrupted, trainer.steps_taken) == (True, 7)

    def fail_after_a_step():
        with open_trainer(resume=True) as trainer:
            steps.append(trainer.step())
            raise KeyError

    with pytest.raises(KeyError) as raised:
        fail_after_a_step()
    assert "saved after step 8" in raised.value.__notes__[0]

    with open_trainer(resume=True) as trainer:
        steps += trainer
        assert trainer.step() is None
        assert trainer.evaluate().perplexity == expected.best_val_perplexity == math.exp(expected.best_val_loss)
    assert folder("run").outcome() == folder("whole").outcome()
    for step, line in zip(steps, folder("whole").metrics("loss"), strict=True):
        assert (step.step, step.tokens, step.skipped) == (line["step"], 64, False)
        assert [step.loss, step.lr, step.grad_norm] == pytest.approx([line["loss"], line["lr"], line["grad_norm"]])


@pytest.mark.parametrize("model", ["gpt2-tiny", "llama-tiny", "bdh-tiny"])
def test_weights_and_gradients_have_the_names_and_shapes_of_the_saved_model(open_trainer, model):
    sizes = {"neurons": 128, "quant": "ternary"} if model == "bdh-tiny" else {}
    with open_trainer(model=model, precision="f32", **sizes) as trainer:
        step = trainer.step()
        trainer.save_model("now")
        saved = whelp.load("now", device=DEVICE, precision="f32")
        assert trainer.weights.keys() == trainer.gradients.keys() == saved.weights.keys()
        for name, weight in trainer.weights.items():
            np.testing.assert_array_equal(weight, saved.weights[name])
            assert trainer.gradients[name].shape == weight.shape
        assert math.hypot(*map(np.linalg.norm, trainer.gradients.values())) == pytest.approx(step.grad_norm, rel=1e-4)
        greedy = {"max_tokens": 4, "temperature": 0}
        assert trainer.generate("the", **greedy) == saved.generate("the", **greedy)
    with pytest.raises(whelp.InputError, match="the trainer is closed"):
        trainer.step()


def test_with_lora_the_weights_are_the_adapters(verse, open_trainer):
    whelp.train(verse, out="base", **SETTINGS | {"steps": 1})
    with open_trainer(model="base", lora=2, layers=None, heads=None, width=None) as trainer:
        trainer.step()
        assert all(".lora_" in name for name in trainer.weights)
        assert sum(weight.size for weight in trainer.weights.values()) == trainer.plan.trainable_parameters
        trainer.save_model("now")
    assert json.loads(Path("now/adapter_config.json").read_text())["r"] == 2


def test_it_learns_the_callers_batch_which_train_cannot_resume(verse, open_trainer):
    with open_trainer(steps=40) as trainer:
        ids = np.array([trainer.tokenize("moon a river")])
        labels = np.where(np.arange(ids.shape[1]) < len("moon"), -100, ids)
        while trainer.steps_taken < 39:
            assert trainer.queue_step(ids, labels, lr=np.float32(0.01))
        assert trainer.generate("moon", max_tokens=8, temperature=0) == " a river"
    with pytest.raises(whelp.InputError, match="own batch or learning rate"):
        whelp.train(out="run", resume=True, progress=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": []}, "no rows"),
        ({"ids": [1, 2]}, "rows of whole numbers"),
        ({"ids": ["moon"]}, "rows of whole numbers"),
        ({"ids": np.ones((1, 2))}, "rows of whole numbers"),
        ({"ids": [[1, 2**40]]}, "rows of whole numbers"),
        ({"ids": [[1, 999]]}, r"ids\[0\]\[1\] is 999"),
        ({"labels": [[1, 2]]}, "needs the `ids`"),
        ({"lr": "fast"}, "lr must be a number"),
    ],
)
def test_bad_arguments_take_no_step(open_trainer, arguments, message):
    with open_trainer() as trainer:
        with pytest.raises(whelp.InputError, match=message):
            trainer.step(**arguments)
        assert trainer.step().step == 1


def test_what_the_callback_raises_ends_and_saves_the_run(open_trainer):
    def stop(event):
        if isinstance(event, whelp.Step) and event.step == 3:
            raise whelp.StopTraining

    with open_trainer(callback=stop) as trainer:
        list(trainer)
        assert saved_steps() == [3]

    def call_back_in(event):
        if isinstance(event, whelp.Step):
            trainer.save()

    with open_trainer(resume=True, callback=call_back_in) as trainer:
        with pytest.raises(whelp.InputError, match="busy"):
            trainer.step()
        assert saved_steps() == [3, 4]


def test_a_diverged_run_is_reported_once_and_can_be_inspected(open_trainer):
    with open_trainer(steps=50, precision="f32") as trainer:
        trainer.step(lr=1e30)
        with pytest.raises(whelp.Error, match="diverged"):
            list(trainer)
        assert not all(np.isfinite(gradient).all() for gradient in trainer.gradients.values())


def test_dropping_a_trainer_saves_it_and_frees_its_folder(open_trainer):
    gc.disable()
    try:
        open_trainer().step()
        assert open_trainer(resume=True).steps_taken == 1
    finally:
        gc.enable()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_the_callers_loop_saves_the_run(verse, number):
    program = f"""
import signal, sys, whelp
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
with whelp.Trainer(sys.argv[1], **{SETTINGS | {"steps": 10**6}!r}) as trainer:
    for step in trainer:
        print(step.step, flush=True)
        if step.step == 2:
            signal.raise_signal({int(number)})
"""
    env = os.environ | {"PYTHONPATH": str(Path(whelp.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", program, verse], env=env, capture_output=True, timeout=60, check=False)
    assert done.returncode == -number, done.stderr
    assert saved_steps()[-1] == folder("run").metrics()[-1]["step"] >= int(done.stdout.split()[-1])


def test_a_table_includes_the_rows_of_tokens_that_train_faster(tmp_path):
    base, events = write_base(tmp_path / "base"), []
    options = {"model": base, "lr": 1e-5, "precision": "f32", "device": DEVICE, "progress": False}
    with whelp.Trainer(write_chats(tmp_path / "chats.jsonl"), callback=events.append, **options) as trainer:
        assert any("never learned" in event.text for event in events if isinstance(event, whelp.Notice))
        trainer.step()
        trainer.save_model("now")
        np.testing.assert_equal(dict(trainer.weights), load_file("now/model.safetensors"))
