"""Any number of ranks trains as one process does. On one GPU, the ranks share it."""

import json
import os
import re

import pytest
from conftest import DEVICE
from launching import Launcher, assert_same_to_rounding, weights_of

SHORT = {"steps": 8, "eval_every": 4, "eval_tokens": 700, "precision": "f32", "lr": 0.003, "dropout": 0.1}
BDH = {"model": "bdh-tiny", "layers": 2, "neurons": 64}
on_cuda = pytest.mark.skipif(not DEVICE.startswith("cuda"), reason="it needs WHELP_TEST_DEVICE=cuda")


@pytest.fixture
def rows(tmp_path):
    """Answers of very different lengths, so that a mean of the ranks' means would show."""
    pairs = [{"prompt": f"Who runs {i}?", "completion": "the wolf" + " and a whelp" * (i * i % 5)} for i in range(43)]
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path


@pytest.fixture
def compare(whelp, new_run):
    """Trains alone and through a launcher, and gives what the latter printed."""

    def train_both(launcher, devices=None, tolerance=1e-4, **settings):
        alone, together = (new_run(name, **{**SHORT, **settings}) for name in ("alone", "together"))
        expected = whelp.json(*alone.args())
        done = launcher(*together.args(devices=devices), "--json")
        result = json.loads(done.stdout)
        assert result["steps"] == expected["steps"]
        assert result["best_val_loss"] == pytest.approx(expected["best_val_loss"], rel=tolerance)
        assert_same_to_rounding(together, alone, tolerance)
        assert len(together.files()) == len(alone.files())
        return done

    return train_both


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_under_mpirun_match_one_process(whelp, compare, ranks):
    done = compare(Launcher(whelp, ranks), batch_size=2, grad_accum=5, sample_every=4, sample_tokens=5)
    assert json.loads(done.stdout)["ranks"] == ranks
    assert done.stderr.count(f"{ranks} ranks: ") == done.stderr.count("model   ") == 1
    assert done.stderr.count("  sample") == 2
    assert "NCCL sums" in done.stderr or "on the host, through MPI" in done.stderr


@pytest.mark.parametrize(("ranks", "pack"), [(2, "true"), (4, "false")])
def test_rows_of_unequal_length_are_weighted_by_all_ranks(whelp, compare, rows, ranks, pack):
    compare(Launcher(whelp, ranks), data=rows, context=96, batch_size=6, **{f"pack={pack}": True})


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "sgd", "lr": 0.3, "clip": 0.2, "batch_size": 7},
        {"optimizer": "muon", "recompute": True},
        {**BDH, "carry_state": True, "chunk": 4, "batch_size": 2, "grad_accum": 2},
    ],
    ids=["clipped", "muon", "carried"],
)
def test_devices_needs_no_mpi(whelp, compare, settings, monkeypatch):
    monkeypatch.setenv("WHELP_MPI", "no-such-library")
    compare(whelp, devices=3, **settings)


def test_a_rank_may_have_nothing_to_do(whelp, compare):
    done = compare(whelp, devices=3, batch_size=2, eval_tokens=20)
    assert "some ranks have nothing to do" in done.stderr


def test_low_bit_weights(whelp, compare):
    # A rounding that flips a code moves the loss by far more than itself.
    compare(whelp, devices=2, tolerance=5e-3, quant="ternary", steps=4, **BDH)


def test_lora(whelp, compare, new_run):
    base = new_run("base", steps=1, tokenizer="byte")
    whelp(*base.args())
    compare(whelp, devices=2, model=base.out, lora=4)


@pytest.mark.skipif(DEVICE != "cpu", reason="it names its own device")
def test_ranks_agree_on_overflow(whelp, compare, new_run):
    tiny = {"width": 16, "context": 8, "eval_tokens": 30, "device": "reference"}
    compare(whelp, devices=2, tolerance=5e-3, precision="f16", loss_scale=2**22, **tiny)
    assert {line["skipped"] for line in new_run("together").metrics("skipped")} == {True, False}


@pytest.mark.skipif(DEVICE != "cpu", reason="it names its own device")
def test_webgpu(whelp, compare):
    compare(Launcher(whelp, 2), device="webgpu", steps=3, eval_tokens=100)


def test_one_rank_under_mpirun_is_a_plain_run(whelp, compare):
    assert "ranks" not in json.loads(compare(Launcher(whelp, 1), tolerance=0).stdout)


def test_a_dry_run_plans_one_ranks_share(whelp, new_run):
    run = new_run(batch_size=4, grad_accum=3)
    plan = whelp.json(*run.args(devices=2, dry_run=True))
    assert (plan["ranks"], plan["grad_accum"], plan["batch_size"]) == (2, 2, 3)
    assert not run.out.exists()


def test_an_interactive_slurm_shell_is_one_process(whelp, new_run):
    """This process stands for the step's task. A shell gives a command its own process group, and srun does not."""
    shell = os.environ | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "40000"}
    shell |= {"SLURM_TASK_PID": str(os.getpid()), "WHELP_MPI": "no-such-library"}
    args = new_run().args(dry_run=True)
    for more in ({}, {"PMI_RANK": "0", "PMI_SIZE": "4"}):
        assert whelp.json(*args, env=shell | more, start_new_session=True).get("ranks", 1) == 1
    assert whelp.json(*args, "--devices", 2, env=shell, start_new_session=True)["ranks"] == 2

    assert "MPI cannot be loaded" in whelp.refusal(*args, env=shell)
    mpirun = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    assert "MPI cannot be loaded" in whelp.refusal(*args, env=shell | mpirun, start_new_session=True)


def test_a_launcher_can_be_ignored(whelp, new_run):
    launched = os.environ | {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}
    args = new_run().args(dry_run=True)
    assert "MPI cannot be loaded" in whelp.refusal(*args, env=launched | {"WHELP_MPI": "no-such-library"})
    assert "leave out --devices" in whelp.refusal(*args, "--devices", 2, env=launched)
    assert "ranks" not in whelp.json(*args, env=launched | {"WHELP_MPI": "off"})


@on_cuda
@pytest.mark.parametrize(
    "settings",
    [
        # Three buckets.
        {"layers": 6, "heads": 8, "width": 512, "context": 64, "precision": "bf16"},
        {"grad_accum": 3, "recompute": True},
        {"grad_accum": 2, "precision": "fp8", "optimizer": "muon"},
    ],
    ids=["buckets", "accumulated", "fp8"],
)
def test_one_rank_through_nccl_equals_a_plain_run(whelp, new_run, settings):
    if settings.get("precision") == "fp8" and '"fp8"' not in whelp("devices", "--json").stdout:
        pytest.skip("this GPU has no fp8")
    plain, linked = (new_run(name, **{**SHORT, **settings}) for name in ("plain", "linked"))
    whelp(*plain.args())
    notices = Launcher(whelp, 1)(*linked.args()).stderr
    buckets = re.search(r"1 rank: NCCL sums the gradients in (\d+) bucket", notices)
    assert buckets, notices
    assert int(buckets[1]) == (3 if "width" in settings else 1)
    assert linked.metrics() == plain.metrics()
    assert weights_of(linked) == weights_of(plain)


@on_cuda
def test_two_ranks_that_share_a_card_match_one(whelp, compare):
    done = compare(Launcher(whelp, 2), device="cuda:0")
    assert "on the host, through MPI, since ranks share a GPU" in done.stderr


@on_cuda
def test_nccl_can_be_left_out(whelp, new_run):
    done = Launcher(whelp, 1)(*new_run(steps=2).args(), env=os.environ | {"WHELP_NCCL": "off"})
    assert "NCCL cannot be used (WHELP_NCCL is off)" in done.stderr
