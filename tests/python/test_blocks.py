"""The weights of GGUF's blocks, against the gguf package."""

import subprocess

import gguf
import numpy as np
import pytest

TYPES = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "tq2_0"]


@pytest.mark.parametrize("name", TYPES)
def test_any_bytes_dequantize_to_the_bits_that_gguf_gives(whelp, name):
    """Among the scales are zeros, subnormals, infinities and NaN."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    blocks = np.random.default_rng(0).integers(0, 256, (3001, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    blocks[:4] = np.array([[0], [0x80], [0xFF], [0x7C]])
    blocks[3, ::2] = 0
    with np.errstate(invalid="ignore"):
        expected = gguf.quants.dequantize(blocks, kind).ravel()

    command = [whelp.program.with_name("whelp_blocks_probe"), name]
    output = subprocess.run(command, input=blocks.tobytes(), capture_output=True, check=True).stdout
    actual = np.frombuffer(output, np.float32)

    is_number = ~np.isnan(expected)
    assert np.array_equal(~np.isnan(actual), is_number)
    assert np.array_equal(actual[is_number].view(np.uint32), expected[is_number].view(np.uint32))
