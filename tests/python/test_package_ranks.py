"""The package under mpirun."""

import os
import sys
import textwrap
from pathlib import Path

import pytest
import whelp
from conftest import DEVICE, TINY, Whelp
from launching import Launcher

SETTINGS = {**TINY, "sample_every": 0, "device": DEVICE, "progress": False}
TIMEOUT = 2 if DEVICE == "cpu" else 9
PRELUDE = f"""
import time
from pathlib import Path
import whelp

def open_run(start, out, **options):
    return start((f"wolf {{number % 7}} runs" for number in range(60)), out=out, **{SETTINGS!r} | options)

def train(out, **options):
    return open_run(whelp.train, out, **options)

def report(text):
    with open(f"report-{{whelp.rank()}}", "a") as file:
        print(text, file=file)
"""


@pytest.fixture
def two_ranks(tmp_path):
    """Runs a program, and gives what each rank has reported."""

    def run(code, status=0):
        env = os.environ | {"PYTHONPATH": str(Path(whelp.__file__).parents[1]), "WHELP_RANK_TIMEOUT": str(TIMEOUT)}
        program = PRELUDE + textwrap.dedent(code)
        Launcher(Whelp(sys.executable), 2)("-c", program, status=status, cwd=tmp_path, env=env, timeout=60)
        return [path.read_text() for path in sorted(tmp_path.glob("report-*"))]

    return run


def test_a_process_alone_is_rank_0(verse, tmp_path):
    assert whelp.rank() == 0
    assert whelp.train(verse, out=tmp_path, dry_run=True, **SETTINGS).ranks == 1


def test_ranks_train_twice_with_an_uneven_pause_between(two_ranks, tmp_path):
    reports = two_ranks(f"""
        report(train("first", dry_run=True).ranks)
        report(train("first").steps)
        if whelp.rank() == 0:
            whelp.export("first", "exported", format="hf")
            time.sleep({TIMEOUT + 1})
        report(train("second", steps=10).steps)
    """)
    assert reports == ["2\n20\n10\n"] * 2
    assert (tmp_path / "exported/model.safetensors").exists()


@pytest.mark.parametrize("stayer", [0, 1])
def test_no_rank_waits_for_one_that_has_ended(two_ranks, stayer):
    (report,) = two_ranks(f"""
        train("first", steps=6)
        if whelp.rank() == {stayer}:
            try:
                train("second")
            except whelp.Error as error:
                report(error)
    """)
    assert "another rank has ended" in report


def test_a_refusal_is_an_input_error_on_every_rank(two_ranks):
    code = """
        try:
            train("run", max_memory=1e-6)
        except whelp.InputError as error:
            report(error)
        # mpirun kills the other rank once one has failed.
        while sum(path.stat().st_size > 0 for path in Path().glob("report-*")) < 2:
            time.sleep(0.01)
        raise SystemExit(2)
    """
    first, second = two_ranks(code, status=2)
    assert "does not fit" in first
    assert "does not fit" in second


def test_ranks_step_together_until_one_leaves(two_ranks, tmp_path):
    reports = two_ranks("""
        train("whole", val=["wolf 12 runs"])
        with open_run(whelp.Trainer, "stepped", val=["wolf 12 runs"]) as trainer:
            for step in trainer:
                trainer.evaluate()
                if whelp.rank() == 1 and step.step == 7:
                    break
        report(trainer.finish().steps)
        with open_run(whelp.Trainer, "stepped", resume=True) as trainer:
            while trainer.queue_step():
                if whelp.rank() == 0:
                    trainer.generate("wolf", max_tokens=2)
        report(trainer.finish().steps)
    """)
    assert reports == ["7\n20\n"] * 2
    whole, stepped = (tmp_path / name / "checkpoints/step-00000020.safetensors" for name in ("whole", "stepped"))
    assert stepped.read_bytes() == whole.read_bytes()


def test_ranks_must_give_a_step_the_same_batch(two_ranks):
    code = """
        with open_run(whelp.Trainer, "run") as trainer:
            report(trainer.step([[1, 2, 3], [3, 2]]).tokens)
            try:
                trainer.step([[1, 2, 3], [3, whelp.rank()]])
            except whelp.Error as error:
                report("called differently" in str(error))
        while sum(path.read_text().count("\\n") for path in Path().glob("report-*")) < 4:
            time.sleep(0.01)
        raise SystemExit(2)
    """
    assert two_ranks(code, status=2) == ["3\nTrue\n"] * 2
