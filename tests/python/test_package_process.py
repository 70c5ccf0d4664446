"""The package among threads, signals, forks and the interpreter's exit. Each test has a process of its own."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import whelp
from conftest import DEVICE, TINY

SETTINGS = {**TINY, "sample_every": 0, "device": DEVICE, "progress": False}
PRELUDE = """
import os, signal, sys, threading, time
from pathlib import Path
import whelp

folder, verse, settings = Path({folder!r}), Path({verse!r}), {settings!r}
load = lambda **options: whelp.load(folder, device=settings["device"], **options)

# None of these ends by itself within the test's time.
calls = dict(
    train=lambda: whelp.train(verse, **settings | dict(steps=10**8), callback=note_step),
    generate=lambda: model.generate("the", max_tokens=10**9),
    eval=lambda: model.eval([verse] * 500, context=1, batch_size=1),
)
stepped = threading.Event()
note_step = lambda event: isinstance(event, whelp.Step) and stepped.set()

def interrupt_soon():
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
"""


@pytest.fixture(scope="module")
def folder(verse, tmp_path_factory):
    return whelp.train(verse, out=tmp_path_factory.mktemp("model"), **SETTINGS).out


@pytest.fixture
def python(folder, verse, tmp_path):
    def run(code, status=0, **env):
        program = PRELUDE.format(folder=str(folder), verse=str(verse), settings=SETTINGS) + textwrap.dedent(code)
        env = os.environ | {"PYTHONPATH": str(Path(whelp.__file__).parents[1]), "HF_HUB_OFFLINE": "1", **env}
        done = subprocess.run(
            [sys.executable, "-c", program],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
            # A shell's background job starts with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def test_ctrl_c_saves_a_run_and_then_raises(python, tmp_path):
    code = """
        threading.Thread(target=lambda: stepped.wait() and interrupt_soon()).start()
        calls["train"]()
    """
    stderr = python(code, status=-signal.SIGINT).stderr
    step = int(max((tmp_path / "run/checkpoints").iterdir()).stem.removeprefix("step-"))
    assert f"KeyboardInterrupt\nThe run in 'run' was saved after step {step};" in stderr


def test_sigterm_saves_a_run_and_then_ends_the_process(python, tmp_path):
    code = """
        threading.Thread(target=lambda: stepped.wait() and os.kill(os.getpid(), signal.SIGTERM)).start()
        try:
            calls["train"]()
        finally:
            print("outlived", flush=True)
    """
    done = python(code, status=-signal.SIGTERM)
    assert done.stdout == ""
    assert "Traceback" not in done.stderr
    assert list((tmp_path / "run/checkpoints").iterdir())


def test_sigterm_is_left_as_it_was(python):
    python("""
        whelp.train(verse, out="first", **settings)
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        heard = []
        signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
        result = whelp.train(verse, callback=lambda _: signal.raise_signal(signal.SIGTERM), **settings)
        assert heard and not result.interrupted
    """)


@pytest.mark.parametrize("call", ["generate", "eval"])
def test_ctrl_c_ends_a_call_and_leaves_the_model_whole(python, call):
    """The signal comes from a Python thread, which runs only if the call has released the GIL."""
    python(f"""
        model = load(batch_size=1)
        before = model.generate("the", seed=1, max_tokens=9)
        interrupt_soon()
        try:
            calls["{call}"]()
        except KeyboardInterrupt as error:
            kept = error
        assert kept.__context__ is None
        assert model.generate("the", seed=1, max_tokens=9) == before
    """)


def test_ctrl_c_ends_logits_that_wait_for_the_device(python):
    code = """
        model = load()
        model.logits("the")  # so that the signal does not meet the import of NumPy
        threading.Thread(target=calls["eval"], daemon=True).start()
        interrupt_soon()
        while True:
            model.logits("the")
    """
    assert python(code, status=-signal.SIGINT).stderr.endswith("KeyboardInterrupt\n")


def test_ctrl_c_ends_logits_that_import_numpy(python):
    code = """
        class Interrupter:
            def find_spec(self, name, *_):
                if name == "numpy":
                    signal.raise_signal(signal.SIGINT)

        model = load()
        sys.meta_path.insert(0, Interrupter())
        model.logits("the")
    """
    assert python(code, status=-signal.SIGINT).stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.parametrize("call", ["load('org/name')", "export('org/name', 'out', format='hf')"])
def test_ctrl_c_ends_a_download(python, tmp_path, call):
    over = threading.Event()

    class Silent(BaseHTTPRequestHandler):
        def do_GET(self):
            over.wait()

        def do_HEAD(self):
            over.wait()

    with ThreadingHTTPServer(("127.0.0.1", 0), Silent) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        try:
            done = python(f"interrupt_soon(); whelp.{call}", -signal.SIGINT, HF_HOME=str(tmp_path), **env)
        finally:
            over.set()
            hub.shutdown()
    assert done.stderr.endswith("KeyboardInterrupt\n")
    assert "whelp.Error" not in done.stderr


def test_the_interpreter_exits_while_daemon_threads_work(python, tmp_path):
    done = python("""
        model = load()
        unread = model.generate("the", max_tokens=10**9, stream=True)
        for call in calls.values():
            threading.Thread(target=call, daemon=True).start()
        stepped.wait()
    """)
    assert "Traceback" not in done.stderr
    assert list((tmp_path / "run/checkpoints").iterdir())


def test_a_forked_child_is_refused_and_can_tokenize_and_exit(python):
    python("""
        def in_child(work):
            if os.fork() == 0:
                work()
                sys.exit()
            assert os.wait()[1] == 0

        def be_refused():
            assert model.tokenizer.encode("the wolf " * 200_000) == ids
            for call in [*calls.values(), load, lambda: next(stream)]:
                try:
                    call()
                except whelp.Error as error:
                    assert "spawn" in str(error)
                else:
                    raise AssertionError(call)

        in_child(lambda: load().generate("the", max_tokens=3))
        model = load()
        ids = model.tokenizer.encode("the wolf " * 200_000)
        stream = model.generate("the", max_tokens=10**9, stream=True)
        next(stream)
        in_child(be_refused)
        next(stream)
    """)


def test_webgpu_leaves_pythons_handlers_alone(python):
    if not any(device.id.startswith("webgpu") for device in whelp.devices()):
        pytest.skip("there is no WebGPU device")
    code = """
        import faulthandler, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.enable()
        signal.signal(signal.SIGINT, lambda *_: print("heard", flush=True))
        whelp.load(folder, device="webgpu").logits("the")
        signal.raise_signal(signal.SIGINT)
        os.abort()
    """
    done = python(code, status=-signal.SIGABRT)
    assert done.stdout == "heard\n"
    assert "Fatal Python error: Aborted" in done.stderr
