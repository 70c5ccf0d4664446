"""Starts whelp as several ranks, and compares what they wrote with what one process did."""

import array
import json
import math
import os
import shutil
import struct
import sys
from pathlib import Path

import pytest
from conftest import REPOSITORY, Whelp

# Open MPI, kept to this machine's loopback and shared memory.
OPEN_MPI = {"plm": "isolated", "pml": "ob1", "btl": "self,vader", "btl_vader_single_copy_mechanism": "none"}
OPEN_MPI |= {"oob_tcp_if_include": "127.0.0.0/8"}


class Launcher(Whelp):
    """Runs the program under mpirun, through `wrapper` if there is one."""

    def __init__(self, whelp, ranks, *wrapper):
        super().__init__(whelp.program)
        mpirun = shutil.which("mpirun") or shutil.which("mpirun", path=REPOSITORY / ".env" / "bin")
        if mpirun is None:
            assert sys.platform != "linux", "there is no mpirun, though the environment that `make` sets up has one"
            pytest.skip("there is no mpirun")
        options = [word for name, value in OPEN_MPI.items() for word in ("--mca", name, value)]
        options += ["-x", "NCCL_SOCKET_IFNAME=lo", "-x", "NCCL_IB_DISABLE=1"]
        # Open MPI leaks from plugins that it unloads, which no suppression can name.
        options += ["-x", "ASAN_OPTIONS=detect_leaks=0"]
        # Where the launcher has a library beside it, that one is sure to understand it.
        library = Path(mpirun).resolve().parents[1] / "lib" / "libmpi.so.40"
        if library.exists() and "WHELP_MPI" not in os.environ:
            options += ["-x", f"WHELP_MPI={library}"]
        self.prefix = [mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *options, "-n", ranks]
        self.prefix += wrapper

    def command(self, *args):
        return [*map(str, self.prefix), *super().command(*args)]

    def __call__(self, *args, **options):
        return super().__call__(*args, **{"timeout": 120, **options})


def weights_of(run):
    """All of the newest checkpoint's, which are f32."""
    data = run.checkpoints()[-1].read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    values = array.array("f")
    for name, tensor in sorted(json.loads(data[8:start]).items()):
        if name.startswith("model."):
            values.frombytes(data[start + tensor["data_offsets"][0] : start + tensor["data_offsets"][1]])
    return values


def assert_same_to_rounding(run, expected, tolerance=1e-4):
    """Every figure of every step and validation, and the last weights."""
    assert len(run.metrics()) == len(expected.metrics()) > 0
    for line, wanted in zip(run.metrics(), expected.metrics(), strict=True):
        assert line.keys() == wanted.keys()
        for key, value in wanted.items():
            # The share that fired is a count, and rounding tips a few of some thousand neurons over 0.
            slack = 2e-4 if key.startswith("fired/") else 0
            assert line[key] == pytest.approx(value, rel=tolerance, abs=slack), f"{key} in {line} is not {value}"
    weights = weights_of(expected)
    assert math.dist(weights_of(run), weights) <= tolerance * math.hypot(*weights)
