"""Clipping, loss scaling, fused optimizers and low-bit operations on NumPy arrays and PyTorch tensors.

They work in the tensors' own memory, on the CPU or on CUDA, and in the order of PyTorch's current stream. Results are
of the arguments' kind. Tensors must be contiguous, and autograd does not record these calls.
"""

from ._low_bit import (
    PackedState,
    Quantized,
    decoder_tail,
    decoder_tail_input_gradient,
    decoder_tail_weight_gradient,
    pack_state,
    projection,
    projection_input_gradient,
    projection_weight_gradient,
    quantize,
    quantize_weights,
    unpack_state,
)
from ._optimizer import (
    AdagradRule,
    AdamWRule,
    GradientCheck,
    LambRule,
    LearnedTensor,
    LossScaling,
    MuonRule,
    Optimizer,
    SgdRule,
    unscale_clip,
    update_loss_scale,
)

__all__ = [
    "AdagradRule",
    "AdamWRule",
    "GradientCheck",
    "LambRule",
    "LearnedTensor",
    "LossScaling",
    "MuonRule",
    "Optimizer",
    "PackedState",
    "Quantized",
    "SgdRule",
    "decoder_tail",
    "decoder_tail_input_gradient",
    "decoder_tail_weight_gradient",
    "pack_state",
    "projection",
    "projection_input_gradient",
    "projection_weight_gradient",
    "quantize",
    "quantize_weights",
    "unpack_state",
    "unscale_clip",
    "update_loss_scale",
]
