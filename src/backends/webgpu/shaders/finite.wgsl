// WGSL may assume that no infinity or NaN exists, so these are found, and passed on, as bits.

const INFINITY_BITS = 0x7f800000u;
// 65520, the first number that rounds to an infinity in f16.
const F16_OVERFLOW_BITS = 0x477ff000u;

fn magnitude_bits(bits: u32) -> u32 { return bits & 0x7fffffffu; }
fn is_finite(bits: u32) -> bool { return magnitude_bits(bits) < INFINITY_BITS; }
