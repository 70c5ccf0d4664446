"""Takes the tensors of NumPy and PyTorch to a device and back. It imports neither: a caller with a tensor has."""

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from ._core import InputError
from ._engine import engine_call

native: Any = importlib.import_module("whelp._core").tensors

_TYPES = ("float64", "float32", "float16", "bfloat16", "int32", "int8")
_OLDEST_GPU = (8, 0)
_opening = threading.Lock()


@functools.cache
def _open(ordinal: int) -> Any:
    """Takes CUDA's number for a device, or -1 for the CPU."""
    if ordinal < 0:
        return native.Device("cpu", ordinal)
    cuda = sys.modules["torch"].cuda
    usable = [cuda.get_device_capability(other) >= _OLDEST_GPU for other in range(ordinal + 1)]
    if not usable[ordinal]:
        raise InputError(f"{cuda.get_device_name(ordinal)} is older than sm_80 (Ampere), which whelp needs")
    # Its own numbers leave out the GPUs that it cannot use.
    with cuda.device(ordinal):
        return native.Device(f"cuda:{sum(usable) - 1}", ordinal)


class Call:
    """The tensors of one call, which are of one library and on one device. It holds none but those that are written."""

    def __init__(self, function: str) -> None:
        self.function = function
        self.written: list[Any] = []
        self._place = ""
        self._torch: Any = None
        self._ordinal = -1

    def read(self, name: str, tensor: Any) -> Any:
        """Checks a tensor, and gives it as the compiled part takes it."""
        name = f"{self.function}: {name}"
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if torch and isinstance(tensor, torch.Tensor):
            if tensor.device.type not in ("cpu", "cuda"):
                raise InputError(f"{name} is on {tensor.device}, and must be on the CPU or on CUDA")
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
                raise InputError(f"{name} must be a plain, dense tensor")
            if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise InputError(f"{name} is a {type(tensor).__name__}, and must be a plain, dense tensor")
            self._check(name, f"a PyTorch tensor on {tensor.device}", tensor.dtype, tensor.is_contiguous())
            self._torch, self._ordinal = torch, tensor.get_device()
            return name, torch.utils.dlpack.to_dlpack(tensor.detach())
        if numpy and isinstance(tensor, numpy.ndarray):
            self._check(name, "a NumPy array", tensor.dtype, tensor.flags.c_contiguous)
            return name, tensor
        raise InputError(f"{name} must be a NumPy array or a PyTorch tensor, not {type(tensor).__name__}")

    def read_optional(self, name: str, tensor: Any) -> Any:
        return None if tensor is None else self.read(name, tensor)

    def write(self, name: str, tensor: Any) -> Any:
        """Like read, for a tensor that is changed in place."""
        argument = self.read(name, tensor)
        if self._torch is None and not tensor.flags.writeable:
            raise InputError(f"{self.function}: {name} is read-only, but is changed in place")
        self.written.append(tensor)
        return argument

    def _check(self, name: str, place: str, dtype: object, is_contiguous: bool) -> None:
        self._place = self._place or place
        if place != self._place:
            raise InputError(f"{name} is {place}, but the first is {self._place}: they must be alike")
        if str(dtype).removeprefix("torch.") not in _TYPES or (str(dtype) == "bfloat16" and "NumPy" in place):
            raise InputError(f"{name} is of {dtype}, and must be of one of {', '.join(_TYPES)}")
        if not is_contiguous:
            raise InputError(f"{name} is not contiguous: make it so, with contiguous() or ascontiguousarray()")

    def result_type(self, dtype: str) -> str:
        if dtype == "bf16" and self._torch is None:
            raise InputError(f"{self.function}: NumPy has no bf16, so ask for f32")
        return dtype

    def device(self) -> Any:
        if not self._place:
            raise InputError(f"{self.function} needs at least one tensor")
        with engine_call(), _opening:
            return _open(self._ordinal)

    def on_stream(self, function: Callable[..., Any], target: Any, *arguments: Any) -> Any:
        """Calls function(target, the current stream, *arguments), and leaves the current CUDA device as it is."""
        with engine_call():
            if self._ordinal < 0:
                return function(target, 0, *arguments)
            cuda = self._torch.cuda
            stream = cuda.current_stream(self._ordinal).cuda_stream
            if cuda.current_device() == self._ordinal:
                return function(target, stream, *arguments)
            with cuda.device(self._ordinal):
                return function(target, stream, *arguments)

    def mark_written(self) -> None:
        """Tells autograd, so that it notices a backward pass through values that are gone."""
        if self._torch is not None and self.written:
            self._torch.autograd.graph.increment_version(self.written)

    def adopt(self, lent: Any) -> Any:
        """A result as the caller's kind of tensor, in whelp's memory."""
        if self._torch is None:
            return sys.modules["numpy"].from_dlpack(lent)
        return self._torch.from_dlpack(lent.__dlpack__())

    def copy(self, lent: Any) -> Any:
        """A result in the caller's memory, which can be kept without holding up a program's."""
        return self.adopt(lent).copy() if self._torch is None else self.adopt(lent).clone()

    def run(self, *arguments: Any, copy: bool = False) -> list[Any]:
        results = self.on_stream(getattr(native, self.function), self.device(), *arguments)
        self.mark_written()
        return [self.copy(lent) if copy else self.adopt(lent) for lent in results]
