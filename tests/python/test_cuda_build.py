"""A GPU that the build has no code for."""

import os

import pytest
from conftest import DEVICE


@pytest.mark.skipif(not DEVICE.startswith("cuda"), reason="needs WHELP_TEST_DEVICE=cuda")
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_without_kernels_is_named_before_any_work(whelp, tmp_path, device):
    # The driver then takes neither the machine code nor the PTX.
    without_code = os.environ | {"CUDA_FORCE_PTX_JIT": "1", "CUDA_DISABLE_PTX_JIT": "1"}
    (tmp_path / "text.txt").write_text("to be or not to be " * 500)
    run = tmp_path / "run"
    message = whelp.refusal("train", tmp_path / "text.txt", "--out", run, "--device", device, env=without_code)
    assert "has no kernels for" in message
    assert "CUDA_ARCHITECTURES=" in message
    assert not (run / "metrics.jsonl").exists()
