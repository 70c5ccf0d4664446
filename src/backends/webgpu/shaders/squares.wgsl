// The sum of squares of each row of the table; see optimizer.cpp. Bound by memory.

#include reduce
#include finite
#read table: u32
#read gradient: u32
#write squares: u32
#parameter first_square: u32

const THREADS = 256u;
// 2^64, whose square is the first that f32 cannot hold.
const TOO_LARGE_BITS = 0x5f800000u;

fn run(group: u32, thread: u32) {
  let start = table[3u * group + 2u];
  var own = vec2f();
  for (var i = thread; i < table[3u * group]; i += THREADS) {
    let bits = gradient[start + i];
    let too_large = magnitude_bits(bits) >= TOO_LARGE_BITS;
    let value = bitcast<f32>(select(bits, 0u, too_large));
    own += vec2f(value * value, f32(too_large));
  }
  let sums = workgroup_sums(own, thread);
  if thread == 0u {
    squares[p.first_square + group] = select(bitcast<u32>(sums.x), INFINITY_BITS, sums.y > 0.0);
  }
}
