"""whelp.ops on NumPy arrays, and on PyTorch tensors on the device that WHELP_TEST_DEVICE names."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import whelp
from whelp import InputError, ops

DEVICE = name if (name := os.environ.get("WHELP_TEST_DEVICE", "")).startswith("cuda") else "cpu"
on_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="needs WHELP_TEST_DEVICE=cuda")


@pytest.fixture(params=["numpy", "torch"])
def make(request):
    def make_tensor(values, dtype=np.float32):
        array = np.array(values, dtype=dtype)
        return array if request.param == "numpy" else torch.from_numpy(array).to(DEVICE)

    return make_tensor


def host(tensor):
    return tensor.cpu().numpy() if isinstance(tensor, torch.Tensor) else tensor


def address(tensor):
    return tensor.data_ptr() if isinstance(tensor, torch.Tensor) else tensor.ctypes.data


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def values_of(quantized):
    """For unpacked codes."""
    codes, scales = host(quantized.codes).astype(np.float64), host(quantized.scales)
    return (codes + quantized.offset) * scales.reshape(scales.shape + (1,) * (codes.ndim - scales.ndim))


def test_neither_whelp_nor_ops_imports_pytorch():
    script = "import sys, numpy, whelp.ops as o; o.unscale_clip(numpy.ones(3), 1); assert 'torch' not in sys.modules"
    env = os.environ | {"PYTHONPATH": str(Path(whelp.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16])
def test_unscale_clip_works_in_the_callers_memory(make, dtype):
    whole = make([7] * 8 + [30, 0, 0, 0, 0] + [7] * 3, dtype)
    other = make(40, dtype)
    norm, found_inf = ops.unscale_clip([whole[8:13], make([], dtype), other], 1, 10)
    assert type(norm) is type(whole)
    assert (norm.tolist(), found_inf.tolist()) == ([pytest.approx(5)], [0])
    assert whole.tolist() == pytest.approx([7] * 8 + [0.6, 0, 0, 0, 0] + [7] * 3, rel=1e-3)
    assert other.item() == pytest.approx(0.8, rel=1e-3)


def test_an_overflow_lowers_the_scale(make):
    scale, tracker = make([8]), make([5], np.int32)
    check = ops.unscale_clip(make([1, np.inf]), 1, scale)
    ops.update_loss_scale(check.found_inf, scale, tracker)
    assert (check.found_inf.item(), scale.item(), tracker.item()) == (1, 4, 0)


def test_the_optimizer_has_groups_a_copy_and_live_state(make):
    a, b, copy = make([1, 1]), make([1]), make([0, 0], np.float16)
    tensors = [ops.LearnedTensor(a, make([12, 0]), name="a", copy=copy), ops.LearnedTensor(b, make([16]), group=1)]
    scaling = ops.LossScaling(initial_scale=4, growth_interval=1)
    optimizer = ops.Optimizer(tensors, [ops.SgdRule(momentum=0.5), ops.AdamWRule()], max_norm=1, loss_scale=scaling)
    del tensors
    assert optimizer.step([0.5, 0.25]).norm.item() == pytest.approx(5)
    assert [*a.tolist(), *b.tolist()] == pytest.approx([0.7, 1, 0.75], abs=1e-6)
    assert copy.tolist() == pytest.approx([0.7, 1], abs=1e-3)
    assert optimizer.loss_scale.item() == 8
    assert optimizer.state["adamw.count.1"].item() == 1
    optimizer.state["sgd.m.a"][1] = 2
    optimizer.step(1)
    assert a[1].item() == 0
    with pytest.raises(InputError, match="a learning rate for each of 2 groups"):
        optimizer.step([1])


def test_the_projection_and_its_gradients(make):
    g = normal(2, 3, 5, 9)
    x = ops.quantize(make(normal(2, 1, 5, 7)), packed=False)
    w = ops.quantize_weights(make(normal(3, 7, 9)), "ternary", packed=False)
    xs, ws = values_of(x), values_of(w)
    assert np.abs(xs - normal(2, 1, 5, 7)).max() <= host(x.scales).max() / 2
    assert host(ops.projection(x, w)) == pytest.approx(xs @ ws, abs=1e-4)
    exact = host(x.codes).astype(np.int32) @ host(w.codes)
    packed = ops.quantize(make(normal(2, 1, 5, 7)))
    assert np.array_equal(host(ops.projection(packed, w, dtype="i32", neurons=4)), exact[..., :4])
    dx = np.einsum("bhtn,hdn->btd", g, ws)[:, None]
    assert host(ops.projection_input_gradient(make(g), x, w)) == pytest.approx(dx, abs=1e-4)
    dw = np.einsum("btd,bhtn->hdn", xs[:, 0], g)
    assert host(ops.projection_weight_gradient(make(g), x, w)) == pytest.approx(dw, abs=1e-4)


def test_the_decoder_tail_and_its_gradients(make):
    g, master = normal(2, 1, 5, 7), normal(27, 7)
    y = ops.quantize(make(abs(normal(2, 3, 5, 9))), qmax=255, positive_only=True, per_token=True, packed=False)
    w = ops.quantize_weights(make(master), "int8", packed=False)
    ys, ws = values_of(y), values_of(w).reshape(3, 9, 7)
    assert y.offset == 128
    assert host(ops.decoder_tail(y, w)) == pytest.approx((ys @ ws).sum(1, keepdims=True), abs=1e-4)
    dy = np.einsum("btd,hnd->bhtn", g[:, 0], master.reshape(3, 9, 7))
    assert host(ops.decoder_tail_input_gradient(make(g), y, w, master=make(master))) == pytest.approx(dy, abs=1e-4)
    dw = np.einsum("bhtn,btd->hnd", ys, g[:, 0]).reshape(27, 7)
    assert host(ops.decoder_tail_weight_gradient(make(g), y, w)) == pytest.approx(dw, abs=1e-4)


def test_a_packed_state_comes_back(make):
    packed = ops.pack_state(make(normal(5, 9)), 8)
    assert (packed.codes.shape, packed.scales.shape) == ((5, 9), (6,))
    assert host(ops.unpack_state(packed)) == pytest.approx(normal(5, 9), abs=host(packed.scales).max() / 2)


def test_bfloat16():
    x = torch.tensor([127.0, -3], dtype=torch.bfloat16, device=DEVICE)
    back = ops.unpack_state(ops.pack_state(x), dtype="bf16")
    assert (back.dtype, back.device, back.tolist()) == (x.dtype, x.device, [127, -3])


def test_a_held_result_keeps_its_values_and_a_dropped_one_is_reused(make):
    x = make([1, 0, 0, 0])
    first = ops.quantize(x, packed=False).codes
    x[0] = -1
    second = ops.quantize(x, packed=False).codes
    assert (first[0].item(), second[0].item()) == (127, -127)
    # A program gives its result in the same memory each time.
    place = address(second)
    del second
    assert all(address(ops.quantize(x, packed=False).codes) == place for _ in range(3))


def test_arguments_are_not_kept_alive(make):
    x = make([3, 4])
    ops.unscale_clip(x, 1)
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None


def test_autograd_notices_a_change_in_place():
    x = torch.ones(4, device=DEVICE, requires_grad=True)
    loss = (x * x).sum()
    ops.unscale_clip(x, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_threads_take_turns(make):
    def norms(size):
        x = make([size] * 4)
        return {ops.unscale_clip(x, 0).norm.item() + ops.pack_state(x).codes[0].item() for _ in range(50)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(norms, [1, 2, 3, 4])) == [{129}, {131}, {133}, {135}]


def test_bad_tensors_are_refused_by_name(make):
    good = make(np.ones(16))
    for gradients, message in [
        ([good, make(np.ones((2, 3))).T], "gradient 1 is not contiguous"),
        ([good[:8], good[4:]], "gradient 0 and gradient 1 overlap"),
        ([good[4:], good[:8]], "gradient 1 and gradient 0 overlap"),
        ([good, good], "are the same tensor"),
        ([good, make([1], np.int64)], "gradient 1 is of (torch.)?int64"),
        ([good, make([1], np.int32)], r"gradient 1 is i32\[1\]"),
        ([good, [1.0]], "gradient 1 must be a NumPy array or a PyTorch tensor, not list"),
        ([good, np.ones(1), torch.ones(1)], "they must be alike"),
        ([], "needs at least one tensor"),
    ]:
        with pytest.raises(InputError, match=message):
            ops.unscale_clip(gradients, 1)
    assert good.tolist() == [1] * 16


def test_what_only_numpy_can_get_wrong():
    frozen = np.frombuffer(np.float32([1, 2]).tobytes(), np.float32)
    assert ops.pack_state(frozen).codes.tolist() == [64, 127]
    with pytest.raises(InputError, match="gradient 0 is read-only"):
        ops.unscale_clip(frozen, 1)
    with pytest.raises(InputError, match="gradient 0 cannot be used: its address must be a multiple of 4 bytes"):
        ops.unscale_clip(np.zeros(9, np.uint8)[1:].view(np.float32), 1)
    with pytest.raises(InputError, match="is of >f4"):
        ops.unscale_clip(np.ones(2, ">f4"), 1)
    with pytest.raises(InputError, match="NumPy has no bf16"):
        ops.unpack_state(ops.pack_state(frozen), dtype="bf16")


def test_the_cpu_takes_any_element_as_a_start():
    whole = np.full(70, 2, np.float32)
    ops.unscale_clip(whole[1:-2], 0, 2)
    assert whole.tolist() == [2] + [1] * 67 + [2, 2]


@on_cuda
def test_cuda_refuses_a_view_that_is_not_aligned():
    with pytest.raises(InputError, match="gradient 0 cannot be used: its address must be a multiple of 16 bytes"):
        ops.unscale_clip(torch.ones(64, device=DEVICE)[1:], 1)


@on_cuda
def test_a_call_is_ordered_within_a_side_stream_and_the_host_does_not_wait():
    x = torch.zeros(1 << 26, device=DEVICE)
    tail = torch.zeros(1024, device=DEVICE)
    side = torch.cuda.Stream(DEVICE)
    for value in (2, 4, 6):  # the first round compiles, which waits
        torch.cuda.synchronize(DEVICE)
        with torch.cuda.stream(side):
            torch.cuda._sleep(400_000_000)
            x.fill_(value)
            check = ops.unscale_clip(x, 0, 2)
            tail.copy_(x[-1024:])
            was_busy = not side.query()
        side.synchronize()
        assert check.norm.item() == pytest.approx(value / 2 * 2**13)
        assert tail.unique().tolist() == [value / 2]
    assert was_busy


@on_cuda
def test_a_dropped_result_is_not_overwritten_while_its_stream_reads_it():
    x = torch.ones(1024, device=DEVICE)
    seen = torch.zeros(1024, dtype=torch.int8, device=DEVICE)
    side = torch.cuda.Stream(DEVICE)
    for _ in range(2):
        x.fill_(1)
        torch.cuda.synchronize(DEVICE)
        with torch.cuda.stream(side):
            codes = ops.pack_state(x).codes
            side.synchronize()
            torch.cuda._sleep(400_000_000)
            seen.copy_(codes)
            del codes
        x.fill_(-1)
        assert ops.pack_state(x).codes.unique().tolist() == [-127]
        torch.cuda.synchronize(DEVICE)
        assert seen.unique().tolist() == [127]


@on_cuda
def test_cuda_copies_neither_arguments_nor_results():
    x = torch.ones(1 << 24, device=DEVICE)
    torch.cuda.reset_peak_memory_stats(DEVICE)
    before = torch.cuda.memory_allocated(DEVICE)
    ops.unscale_clip(x, 0, 2)
    back = ops.unpack_state(ops.pack_state(x))
    assert torch.cuda.max_memory_allocated(DEVICE) - before < 1 << 16
    assert (back.device, back[-1].item()) == (x.device, pytest.approx(0.5))
