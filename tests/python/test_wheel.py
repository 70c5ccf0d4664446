"""The wheel, packed from build/ and installed in a new virtual environment."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
ENVIRONMENT = (REPOSITORY / ".env").resolve()
OF_THE_SYSTEM = re.compile(r"ld-linux|lib(c|m|dl|rt|pthread|resolv|gcc_s|cublasLt|cudnn|nvrtc)\.so")

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the wheel is for Linux"),
    pytest.mark.skipif("WHELP" in os.environ, reason="these test build/, and WHELP names another program"),
]


def run(*command, cwd=None, **variables):
    env = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode(errors="replace")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, REPOSITORY / "scripts" / "make_wheel.py", folder)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def venv(wheel, tmp_path_factory):
    """It borrows NumPy and PyTorch from the environment, so nothing is downloaded."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", folder)
    run(folder / "bin" / "python", "-m", "pip", "install", "--no-index", wheel)
    return folder


@pytest.fixture(scope="module")
def package(venv):
    return Path(sysconfig.get_path("platlib", "venv", {"base": venv, "platbase": venv}), "whelp")


def binaries(package):
    return [package / "bin" / "whelp", *package.rglob("*.so*")]


def test_name_and_contents(wheel, whelp):
    version = whelp("--version").stdout.split()[-1]
    assert re.fullmatch(rf"whelp-{version}-cp312-abi3-manylinux_2_\d+_\w+\.whl", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        metadata = archive.read(f"whelp-{version}.dist-info/METADATA").decode()
    assert {"whelp/py.typed", "whelp/lib/whelp/webgpu.so", "whelp/licenses/onednn/LICENSE"} <= names
    assert re.findall(r"^Requires-Dist: (\w+)[^;\n]*$", metadata, re.MULTILINE) == ["numpy"]


def test_it_needs_only_private_libraries_and_the_systems(package):
    own = {path.name for path in binaries(package)}
    assert all("-whelp-" in path.name for path in (package / "lib" / "whelp" / "bundled").iterdir())
    for path in binaries(package):
        needed = run(ENVIRONMENT / "bin" / "patchelf", "--print-needed", path).split()
        assert [name for name in needed if name not in own and not OF_THE_SYSTEM.match(name)] == [], path
        folders = run(ENVIRONMENT / "bin" / "patchelf", "--print-rpath", path).strip().split(":")
        assert all(folder.startswith("$ORIGIN") for folder in folders), path


def test_the_build_behind_it_loads_nothing_from_the_current_folder():
    build = REPOSITORY / "build"
    for path in [build / "bin" / "whelp", *build.glob("lib/**/*.so"), *build.glob("python/whelp/*.so")]:
        folders = run(ENVIRONMENT / "bin" / "patchelf", "--print-rpath", path).strip().split(":")
        assert all(folder.startswith(("/", "$ORIGIN")) for folder in folders), path


def test_it_names_no_folder_of_the_build(package):
    folders = [os.fsencode(folder) + b"/" for folder in (REPOSITORY / "src", ENVIRONMENT)]
    assert [path.name for path in binaries(package) if any(folder in path.read_bytes() for folder in folders)] == []


def test_the_command_trains_and_generates(venv, new_run):
    trained = new_run(device="cpu")
    run(venv / "bin" / "whelp", *trained.args())
    losses = [record["loss"] for record in trained.metrics("loss")]
    assert losses[-1] < losses[0]
    text = run(venv / "bin" / "python", "-m", "whelp", "generate", trained.out, "--prompt", "the ", "--device", "cpu")
    assert len(text) > 10


def test_a_module_that_was_not_built_says_what_to_run(venv, package):
    module = package / "lib" / "whelp" / "webgpu.so"
    moved = module.rename(module.with_suffix(".gone"))
    try:
        assert re.search("webgpu module was not built.*`make build`", run(venv / "bin" / "whelp", "devices"))
    finally:
        moved.rename(module)


def test_it_reads_parquet_in_a_process_with_pyarrow(venv, tmp_path):
    script = """
import pyarrow, pyarrow.parquet, torch, whelp
pyarrow.parquet.write_table(pyarrow.table({"text": [f"wolf {i}" for i in range(50)]}), "rows.parquet")
whelp.train("rows.parquet", out="run", device="cpu", layers=1, heads=2, width=32, context=16, steps=2, sample_every=0)
print(pyarrow.parquet.read_table("rows.parquet").num_rows)
"""
    assert run(venv / "bin" / "python", "-c", script, cwd=tmp_path).splitlines()[-1] == "50"


@pytest.mark.parametrize("order", ["torch, whelp", "whelp, torch"])
def test_it_shares_a_process_with_pytorch(venv, package, verse, tmp_path, order):
    script = f"""
import json, sys, {order}
whelp.train(sys.argv[1], out="run", device="cpu", layers=1, heads=2, width=32, context=16, steps=20, sample_every=0)
text = whelp.load("run", device="cpu").generate("the ", max_tokens=8)
try:
    whelp.load("absent/run/folder")
except whelp.InputError as error:
    refusal = str(error)
total = (torch.ones(300, 300) @ torch.ones(300, 300)).double().sum().item()
print(json.dumps([whelp.__file__, str(text), refusal, total]))
"""
    output = run(venv / "bin" / "python", "-c", script, verse, cwd=tmp_path)
    file, text, refusal, total = json.loads(output.splitlines()[-1])
    assert Path(file).parent == package
    assert text
    assert "absent/run/folder" in refusal
    assert total == 300**3


def test_a_missing_nvidia_library_is_named_and_then_found_in_nvidias_wheel(venv, package):
    module = package / "lib" / "whelp" / "cuda.so"
    if not module.exists():
        pytest.skip("the cuda back end was not built")
    # Under another name, since this machine has the real one.
    real = re.search(r"libnvrtc\.so\.13 => (\S+)", run("ldd", REPOSITORY / "build" / "lib" / "whelp" / "cuda.so"))[1]
    run(ENVIRONMENT / "bin" / "patchelf", "--add-needed", "libnvrtc.so.99", module)
    try:
        assert "libnvrtc.so.99 was not found: run `pip install 'whelp[cuda]'`" in run(venv / "bin" / "whelp", "devices")
        folder = package.parent / "nvidia" / "cu13" / "lib"
        folder.mkdir(parents=True)
        (folder / "libnvrtc.so.99").symlink_to(real)
        assert "libnvrtc.so.99" not in run(venv / "bin" / "whelp", "devices")
    finally:
        run(ENVIRONMENT / "bin" / "patchelf", "--remove-needed", "libnvrtc.so.99", module)
