"""BDH's integer matmuls, their gradients and its packed state.

B is the batch, T the tokens, D the hidden size and H the heads, each of N neurons, of which the first n are used.
"""

from dataclasses import dataclass
from typing import Any, Literal, cast

from ._core import InputError
from ._tensors import Call

type FloatType = Literal["f32", "f16", "bf16"]


@dataclass(frozen=True, eq=False)
class Quantized[Array]:
    """A tensor [..., columns] whose values are (code + offset) * scale.

    The codes are int32 [..., ceil(columns / 4)] with four in a word, or int8 [..., columns].
    """

    codes: Array
    scales: Array
    columns: int
    offset: int = 0


@dataclass(frozen=True, eq=False)
class PackedState[Array]:
    """int8 codes in a state's shape, and a float32 scale for each block of them."""

    codes: Array
    scales: Array
    block: int = 32


def _codes(call: Call, name: str, x: Quantized[Any]) -> Any:
    if not isinstance(x, Quantized):
        raise InputError(f"{call.function}: {name} must be a Quantized, as quantize gives, not {type(x).__name__}")
    return call.read(f"{name}.codes", x.codes), call.read_optional(f"{name}.scales", x.scales), x.columns, x.offset


def quantize[Array](
    x: Array,
    *,
    scales: Array | None = None,
    qmax: int = 127,
    positive_only: bool = False,
    per_token: bool = False,
    packed: bool = True,
) -> Quantized[Array]:
    """code = clamp(round(x / scale)). Without `scales`, each row's is max|x| / qmax, or each token's over its heads."""
    call = Call("quantize")
    codes, *found = call.run(
        call.read("x", x), call.read_optional("scales", scales), qmax, positive_only, per_token, packed
    )
    shape = cast(Any, x).shape
    return Quantized(codes, found[0] if scales is None else scales, shape[-1] if shape else 1, 128 if qmax > 127 else 0)


def quantize_weights[Array](
    w: Array, format: Literal["int8", "ternary", "binary"], *, packed: bool = True
) -> Quantized[Array]:
    """Takes an encoder [H, D, N], which gets a scale for each head, or a decoder [H * N, D], which gets one."""
    call = Call("quantize_weights")
    codes, scales = call.run(call.read("w", w), format, packed)
    return Quantized(codes, scales, cast(Any, w).shape[-1])


def projection[Array](
    x: Quantized[Array], w: Quantized[Array], *, dtype: FloatType | Literal["i32"] = "f32", neurons: int | None = None
) -> Array:
    """x [B, 1 or H, T, D], w [H, D, N] -> [B, H, T, n]. With "i32" it gives the exact sums of the codes."""
    call = Call("projection")
    return cast(Array, call.run(_codes(call, "x", x), _codes(call, "w", w), call.result_type(dtype), neurons)[0])


def decoder_tail[Array](
    y: Quantized[Array], w: Quantized[Array], *, dtype: FloatType | Literal["i32"] = "f32"
) -> Array:
    """y [B, H, T, n] with one scale or one for each token, w [H * N, D] -> [B, 1, T, D]."""
    call = Call("decoder_tail")
    return cast(Array, call.run(_codes(call, "y", y), _codes(call, "w", w), call.result_type(dtype))[0])


def projection_input_gradient[Array](
    g: Array, x: Quantized[Array], w: Quantized[Array], *, master: Array | None = None
) -> Array:
    """Passes g straight through both roundings to x. The float `master` weights take the place of w's values."""
    call = Call("projection_input_gradient")
    operands = call.read("g", g), _codes(call, "x", x), _codes(call, "w", w), call.read_optional("master", master)
    return cast(Array, call.run(*operands)[0])


def projection_weight_gradient[Array](g: Array, x: Quantized[Array], w: Quantized[Array]) -> Array:
    """float32 [H, D, N], and 0 for the neurons past n."""
    call = Call("projection_weight_gradient")
    return cast(Array, call.run(call.read("g", g), _codes(call, "x", x), _codes(call, "w", w))[0])


def decoder_tail_input_gradient[Array](
    g: Array, y: Quantized[Array], w: Quantized[Array], *, master: Array | None = None
) -> Array:
    """Passes g straight through both roundings to y. The float `master` weights take the place of w's values."""
    call = Call("decoder_tail_input_gradient")
    operands = call.read("g", g), _codes(call, "y", y), _codes(call, "w", w), call.read_optional("master", master)
    return cast(Array, call.run(*operands)[0])


def decoder_tail_weight_gradient[Array](g: Array, y: Quantized[Array], w: Quantized[Array]) -> Array:
    """float32 [H * N, D], and 0 for the neurons past n."""
    call = Call("decoder_tail_weight_gradient")
    return cast(Array, call.run(call.read("g", g), _codes(call, "y", y), _codes(call, "w", w))[0])


def pack_state[Array](state: Array, block: int = 32) -> PackedState[Array]:
    """Cuts floats of any shape, in order, into blocks whose scale is max|value| / 127."""
    call = Call("pack_state")
    codes, scales = call.run(call.read("state", state), block)
    return PackedState(codes, scales, block)


def unpack_state[Array](packed: PackedState[Array], *, dtype: FloatType = "f32") -> Array:
    """Gives each value back to within half its block's scale."""
    call = Call("unpack_state")
    codes, scales = call.read("packed.codes", packed.codes), call.read("packed.scales", packed.scales)
    return cast(Array, call.run(codes, scales, packed.block, call.result_type(dtype))[0])
