"""Fixtures that run the whelp program: the one that WHELP names, or else build/bin/whelp.

Training runs on the device that WHELP_TEST_DEVICE names, or else on the CPU.
"""

import json
import os
import random
import subprocess
import time
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
DEVICE = os.environ.get("WHELP_TEST_DEVICE", "cpu")
TINY = {"layers": 1, "heads": 2, "width": 32, "context": 16, "batch_size": 4, "steps": 20, "lr": 0.01, "warmup": 5}


def offline(env):
    """Keeps whelp from the hub, unless a test gives it an environment that sets HF_HUB_OFFLINE."""
    return os.environ | {"HF_HUB_OFFLINE": "1"} if env is None else {"HF_HUB_OFFLINE": "1", **env}


class Whelp:
    def __init__(self, program):
        self.program = program

    def command(self, *args):
        return [str(self.program), *(arg if isinstance(arg, bytes) else str(arg) for arg in args)]

    def __call__(self, *args, status=0, env=None, **options):
        """Runs to the end and checks the exit status. Options go to subprocess.run; streams are UTF-8 text."""
        options = {"encoding": "utf-8", "errors": "surrogateescape", "timeout": 600, **options}
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(self.command(*args), capture_output=True, check=False, env=offline(env), **options)
        assert done.returncode == status, done.stderr
        return done

    def json(self, *args, **options):
        """The one object that the command prints under --json."""
        return json.loads(self(*args, "--json", **options).stdout, parse_constant=pytest.fail)

    def refusal(self, *args, **options):
        """The message of a command that must exit with status 2 and print no result."""
        done = self(*args, status=2, **options)
        assert done.stdout == ""
        return done.stderr

    def start(self, *args, env=None, **options):
        """Starts the program and returns its subprocess.Popen."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        return subprocess.Popen(self.command(*args), env=offline(env), **options)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the tests' kernel picks and tokens out of the user's cache, but not compiled shaders or downloads."""
    with pytest.MonkeyPatch.context() as patch:
        cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        patch.setenv("MESA_SHADER_CACHE_DIR", cache)
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(Path(cache) / "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def whelp():
    program = Path(os.environ.get("WHELP", REPOSITORY / "build" / "bin" / "whelp")).resolve()
    assert program.is_file(), f"{program} does not exist: run `make build`, or name the program in WHELP"
    return Whelp(program)


@pytest.fixture(scope="session")
def verse(tmp_path_factory):
    """A file of 20,000 characters or so, regular enough for a tiny model to learn something in a few steps."""
    draw = random.Random(0)
    words = ["the", "a", "whelp", "wolf", "moon", "river", "runs", "sleeps", "under", "over", "café", "and"]
    path = tmp_path_factory.mktemp("text") / "verse é.txt"
    path.write_text("".join(" ".join(draw.choices(words, k=6)) + "\n" for _ in range(650)), encoding="utf-8")
    return path


class Run:
    """A folder for `whelp train`, with the arguments that train a tiny model in it."""

    def __init__(self, data, out, settings):
        self.data, self.out = data, out
        self.settings = {**TINY, "sample_every": 0, "device": DEVICE, **settings}
        self.settings.setdefault("deterministic", self.settings["device"].startswith(("cuda", "webgpu")))

    def args(self, **changes):
        """The whole command. A setting that is None or False is left out."""
        args = ["train", self.data, "--out", self.out]
        for name, value in {**self.settings, **changes}.items():
            if value is not None and value is not False:
                args += [f"--{name}"] if value is True else [f"--{name}", value]
        return args

    def metrics(self, key=None):
        """The whole lines so far, without their timings; all, or those that have a key."""
        path = self.out / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        records = [json.loads(line, parse_constant=pytest.fail) for line in lines]
        timings = ("tokens_per_s", "elapsed_s")
        return [{k: v for k, v in r.items() if k not in timings} for r in records if key is None or key in r]

    def checkpoints(self):
        return sorted(self.out.glob("checkpoints/*.safetensors"))

    def files(self):
        paths = (path for path in self.out.rglob("*") if path.is_file())
        return {str(path.relative_to(self.out)): path.read_bytes() for path in paths}

    def outcome(self):
        """What must not depend on where a run was broken off."""
        files = {name: data for name, data in self.files().items() if not name.endswith((".safetensors", ".whelp"))}
        model = "adapter_model.safetensors" if self.settings.get("lora") else "model.safetensors"
        weights = [self.out / model, self.checkpoints()[-1]]
        return {**files, "metrics.jsonl": self.metrics(), **{path.name: path.read_bytes() for path in weights}}

    def wait_for_step(self, step, process):
        """Returns once the metrics reach the step, or the process has ended."""
        path = self.out / "metrics.jsonl"
        deadline = time.monotonic() + 300
        while process.poll() is None and not (path.exists() and f'"step":{step},' in path.read_text()):
            assert time.monotonic() < deadline
            time.sleep(0.001)


@pytest.fixture
def new_run(verse, tmp_path):
    return lambda name="run", data=verse, **settings: Run(data, tmp_path / name, settings)


@pytest.fixture
def start(whelp):
    """Whelp.start, for a process that must not outlive its test."""
    processes = []

    def start_one(*args, **options):
        processes.append(whelp.start(*args, **options))
        return processes[-1]

    yield start_one
    for process in processes:
        process.kill()
        process.wait()
