"""What ends one rank ends all of them, and the run resumes."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from conftest import DEVICE
from launching import Launcher, assert_same_to_rounding

ENDLESS = {"steps": 10**6, "schedule": "constant", "precision": "f32", "lr": 0.001, "dropout": 0.1}
ENDLESS |= {"eval_every": 10**6, "save_every": 5, "eval_tokens": 100}
# Keeps mpirun from seeing a rank's end, so that it kills none of the others.
SHIELD = """own="$0/$OMPI_COMM_WORLD_RANK"
"$@" 2> "$own.errors" & echo $! > "$own.id"
wait $!; echo $? > "$own.part"; mv "$own.part" "$own.status"
for _ in $(seq 1200); do [ -e "$0/over" ] && break; sleep 0.1; done"""


def wait_until(condition):
    """Ranks have a minute."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def children_of(process):
    found = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, check=True)
    return [int(word) for word in found.stdout.split()]


def is_running(process_id):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(process_id)], capture_output=True, check=False).stdout
    return state.strip()[:1] not in (b"", b"Z")


def cut_short(run, more_steps):
    """Moves the end of a constant schedule to shortly after the last checkpoint."""
    steps = int(run.checkpoints()[-1].stem.removeprefix("step-")) + more_steps
    path = run.out / "run.toml"
    path.write_text(path.read_text().replace(f"steps = {ENDLESS['steps']}\n", f"steps = {steps}\n"))
    return steps


@pytest.fixture
def impatient(monkeypatch):
    # A third of it is the time to release the device in.
    monkeypatch.setenv("WHELP_RANK_TIMEOUT", "3" if DEVICE == "cpu" else "9")


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(("victim", "blow"), [(1, signal.SIGKILL), (0, signal.SIGSTOP)], ids=["killed", "frozen"])
def test_the_others_outlive_no_rank_and_fewer_resume(whelp, new_run, tmp_path, victim, blow):
    run = new_run(**ENDLESS)
    mpirun = Launcher(whelp, 3, "sh", "-c", SHIELD, tmp_path).start(*run.args())
    try:
        wait_until(lambda: len(run.metrics()) >= 12 or any(tmp_path.glob("*.status")))
        os.kill(int((tmp_path / f"{victim}.id").read_text()), blow)
        others = [rank for rank in range(3) if rank != victim]
        wait_until(lambda: all((tmp_path / f"{rank}.status").exists() for rank in others))
        assert [(tmp_path / f"{rank}.status").read_text() for rank in others] == ["1\n", "1\n"]
        assert f"rank {victim} has shown no sign of life" in (tmp_path / f"{others[0]}.errors").read_text()
    finally:
        for path in tmp_path.glob("*.id"):
            if not path.with_suffix(".status").exists():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(path.read_text()), signal.SIGKILL)
        (tmp_path / "over").touch()
        mpirun.communicate(timeout=60)

    steps = cut_short(run, 4)
    assert "resuming after step" in Launcher(whelp, 2)("train", "--out", run.out, "--resume").stderr
    alone = new_run("alone", **ENDLESS | {"steps": steps})
    whelp(*alone.args())
    assert_same_to_rounding(run, alone)


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    ("blow", "message"), [(signal.SIGKILL, b"has died"), (signal.SIGSTOP, b"no sign of life")], ids=["killed", "frozen"]
)
def test_devices_ends_with_a_lost_child(new_run, start, blow, message):
    run = new_run(**ENDLESS)
    parent = start(*run.args(devices=3))
    run.wait_for_step(7, parent)
    children = children_of(parent)
    os.kill(children[0], blow)
    _, errors = parent.communicate(timeout=60)
    assert parent.returncode == 1
    assert errors.count(b"error: ") == errors.count(message) == errors.count(b"--resume continues") == 1
    assert not any(map(is_running, children))


def test_children_die_with_their_parent(new_run, start):
    run = new_run(**ENDLESS)
    parent = start(*run.args(devices=3))
    run.wait_for_step(2, parent)
    children = children_of(parent)
    parent.kill()
    wait_until(lambda: not any(map(is_running, children)))
    assert parent.stderr.read().count(b"rank 0 has died") == 2


def test_a_signal_to_one_rank_saves_and_ends_all(whelp, new_run, start):
    # Had the ranks' weights drifted apart, resuming from rank 0's would not give the same bytes.
    settings = ENDLESS | {"optimizer": "muon", "save_every": 0}
    run = new_run(**settings)
    parent = start(*run.args(devices=2))
    run.wait_for_step(3, parent)
    os.kill(children_of(parent)[0], signal.SIGTERM)
    _, errors = parent.communicate(timeout=60)
    assert parent.returncode == 130
    assert f"saved after step {run.metrics()[-1]['step']};".encode() in errors

    unbroken = new_run("unbroken", **settings | {"steps": cut_short(run, 3)})
    whelp(*unbroken.args(devices=2))
    assert "bits will differ" not in whelp("train", "--out", run.out, "--resume", "--devices", 2).stderr
    assert run.metrics() == unbroken.metrics()
    assert run.checkpoints()[-1].read_bytes() == unbroken.checkpoints()[-1].read_bytes()


def test_a_slow_rank_is_not_lost(whelp, new_run, start, tmp_path, monkeypatch):
    monkeypatch.setenv("WHELP_RANK_TIMEOUT", "2")
    # Rank 0 reads its settings first and rank 1 after it, and each waits for this pipe.
    config = tmp_path / "slow.toml"
    os.mkfifo(config)
    parent = start(*new_run(steps=2).args(devices=2, config=config))
    for pause in (3, 1):
        time.sleep(pause)
        assert parent.poll() is None
        config.write_text("seed = 2\n")
    _, errors = parent.communicate(timeout=60)
    assert parent.returncode == 0, errors


@pytest.mark.skipif(sys.platform != "linux", reason="it needs LD_PRELOAD")
def test_a_child_that_is_slow_to_start_is_not_lost(new_run, start, tmp_path):
    # The loader of each process waits for this pipe, and goes on without it when it proves empty.
    gate = tmp_path / "gate"
    os.mkfifo(gate)
    env = os.environ | {"WHELP_RANK_TIMEOUT": "2", "LD_PRELOAD": str(gate)}
    parent = start(*new_run(steps=2).args(devices=2), env=env)
    gate.write_bytes(b"")
    time.sleep(3.5)
    assert parent.poll() is None
    gate.write_bytes(b"")
    _, errors = parent.communicate(timeout=60)
    assert parent.returncode == 0, errors


@pytest.mark.usefixtures("impatient")
def test_a_rank_that_cannot_be_interrupted_is_ended(new_run, start, tmp_path):
    # The pipe stands in for a GPU that waits for a lost rank.
    config = tmp_path / "never.toml"
    os.mkfifo(config)
    parent = start(*new_run().args(devices=2, config=config))
    with config.open("w"):
        os.kill(children_of(parent)[0], signal.SIGKILL)
        _, errors = parent.communicate(timeout=60)
    assert parent.returncode == 1
    assert b"rank 1 has died. Rank 0 is busy or waits for its device" in errors


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--seed 2", "rank 1: this rank has seed = 2, and rank 0 has seed = 1"),
        ("--val 0.2", "rank 1: this rank has data with the fingerprint"),
        ("--config missing.toml", "rank 1: cannot"),
    ],
)
def test_one_ranks_refusal_ends_all(whelp, new_run, extra, message):
    run = new_run()
    script = f'[ "$OMPI_COMM_WORLD_RANK" = 0 ] && exec "$@"; exec "$@" {extra}'
    errors = Launcher(whelp, 2, "sh", "-c", script, "sh").refusal(*run.args())
    assert errors.count("error: ") == 1
    assert message in errors
    assert not run.out.exists()


def test_refusals_are_told_once(whelp, new_run):
    def refusal(*args, **options):
        errors = whelp.refusal(*args, **options)
        assert errors.count("error: ") == 1
        return errors

    assert "can be read only once" in refusal(*new_run(data="-").args(devices=3), input="text")
    assert "does not fit" in refusal(*new_run().args(devices=3, max_memory=1e-6))
    assert "--devices must be from 1 to 64" in refusal(*new_run().args(devices=0))
    assert "WHELP_RANK_TIMEOUT" in refusal(*new_run().args(devices=2), env=os.environ | {"WHELP_RANK_TIMEOUT": "soon"})


def test_divergence_is_told_once(whelp, new_run):
    errors = whelp(*new_run(lr=1e30, warmup=0, steps=40, precision="f32").args(devices=2), status=1).stderr
    assert errors.count("error: ") == errors.count("training diverged") == 1
