// Each workgroup's sum of the squares of its unscaled gradients, or an infinity if one of them is too large.

#include reduce
#include finite
#include windows
#include unscale
#read values: u32
#write squares: u32

#if HALF
const TOO_LARGE_BITS = F16_OVERFLOW_BITS;

// As f32.
fn element_bits(at: u32) -> u32 {
  let bits = values[at / 2u] >> (at % 2u * 16u);
  return select(bitcast<u32>(unpack2x16float(bits).x), INFINITY_BITS, (bits & 0x7c00u) == 0x7c00u);
}
#else
// 2^64, whose square is the first that f32 cannot hold.
const TOO_LARGE_BITS = 0x5f800000u;

fn element_bits(at: u32) -> u32 { return values[at]; }
#end

fn run(group: u32, thread: u32) {
  let share = table[group];
  let factor = unscale_factor();
  var own = vec2f();
  for (var i = thread; i < share.count; i += THREADS) {
    let bits = element_bits(share.starts[0] + i);
    let unscaled = factor * bitcast<f32>(bits);
    let too_large = !is_finite(bits) || magnitude_bits(bitcast<u32>(unscaled)) >= TOO_LARGE_BITS;
    own += select(vec2f(unscaled * unscaled, 0.0), vec2f(0.0, 1.0), too_large);
  }
  let sums = workgroup_sums(own, thread);
  if thread == 0u {
    squares[share.number] = select(bitcast<u32>(sums.x), INFINITY_BITS, sums.y > 0.0);
  }
}
