// WGSL leaves open which way a conversion to f16 rounds, and what becomes of a value that is too large: a GPU may give
// the largest finite one, and hide an overflow from loss scaling. So both are settled in the bits, before it converts.

#include finite

// 2^-14. Smaller numbers keep fewer bits, and are left to the GPU.
const F16_NORMAL_BITS = 0x38800000u;

fn to_half(value: Vector) -> StoredVector {
  let bits = bitcast<vec4u>(vec4f(value));
  let magnitude = bits & vec4u(0x7fffffffu);
  let nearest_even = (magnitude + 0xfffu + ((magnitude >> vec4u(13u)) & vec4u(1u))) & vec4u(~0x1fffu);
  let in_range = select(magnitude, nearest_even, magnitude >= vec4u(F16_NORMAL_BITS));
  let rounded = select(in_range, max(magnitude, vec4u(INFINITY_BITS)), magnitude >= vec4u(F16_OVERFLOW_BITS));
  return StoredVector(narrow(bitcast<vec4f>(rounded | (bits ^ magnitude))));
}
