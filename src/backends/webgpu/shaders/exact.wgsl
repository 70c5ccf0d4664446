// The arithmetic of core/low_bit.h, to the bit. WGSL's division may be off by 2.5 units in the last place, so where that
// matters this divides in integers. Floats come and go as their bits, and have no sign.

#include finite

// numerator · 2^exponent / denominator, rounded to the nearest even. The numerator's low half comes first, and the
// denominator is below 2^31. What would be subnormal is 0.
fn rounded_ratio(numerator: vec2u, exponent: i32, denominator: u32) -> u32 {
  if all(numerator == vec2u()) {
    return 0u;
  }
  var rest = numerator;
  var remainder = 0u;
  var quotient = 0u;
  var biased = exponent + 64 + 151;
  // One bit more than an f32 keeps.
  while quotient < (1u << 24u) {
    remainder = (remainder << 1u) | (rest.y >> 31u);
    rest = (rest << vec2u(1u)) | vec2u(0u, rest.x >> 31u);
    let fits = remainder >= denominator;
    remainder -= select(0u, denominator, fits);
    quotient = (quotient << 1u) | u32(fits);
    biased--;
  }
  let half_goes_up = (remainder | rest.x | rest.y | (quotient & 2u)) != 0u;
  let bits = (u32(clamp(biased, 1, 255) - 1) << 23u) + ((quotient + u32(half_goes_up)) >> 1u);
  return select(min(bits, INFINITY_BITS), 0u, biased < 1);
}

// A float is significand_of(bits) · 2^exponent_of(bits).
fn significand_of(bits: u32) -> u32 { return (bits & 0x7fffffu) | select(0u, 0x800000u, bits >= 0x800000u); }
fn exponent_of(bits: u32) -> i32 { return max(i32(bits >> 23u), 1) - 150; }

// b is finite and not 0.
fn divide(a: u32, b: u32) -> u32 {
  let numerator = vec2u(0u, significand_of(a) << 8u);
  return select(a, rounded_ratio(numerator, exponent_of(a) - 40 - exponent_of(b), significand_of(b)), is_finite(a));
}

// For coding: that of a NaN is 0.
fn magnitude_of(bits: u32) -> u32 { return select(magnitude_bits(bits), 0u, magnitude_bits(bits) > INFINITY_BITS); }

fn scale_for(magnitude: u32, qmax: u32, least: f32) -> u32 {
  return max(divide(magnitude, bitcast<u32>(f32(qmax))), bitcast<u32>(least));
}

// |x| / scale with halves rounded up or to even, or some number above every code.
fn steps_of(magnitude: u32, scale: u32, to_even: bool) -> i32 {
  if scale == 0u || scale >= INFINITY_BITS {
    return 0;
  }
  var steps = min(bitcast<f32>(magnitude) / bitcast<f32>(scale), 256.0);
  if abs(fract(steps) - 0.5) < 0x1p-12f {
    steps = bitcast<f32>(divide(magnitude, scale));
  }
  return select(i32(steps) + i32(fract(steps) >= 0.5), i32(round(steps)), to_even);
}
