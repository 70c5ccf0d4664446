// WGSL has no bf16, but that is the upper half of an f32. A thread for each word, which holds two. Bound by memory.

#include vector
#read words: u32
#write result: Vector
#parameter first_word: u32
#parameter count: u32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let pair = group * THREADS + thread;
  if 2u * pair >= p.count {
    return;
  }
  let word = words[p.first_word + pair];
  store_result(2u * pair, bitcast<f32>(word << 16u));
  if 2u * pair + 1u < p.count {
    store_result(2u * pair + 1u, bitcast<f32>(word & 0xffff0000u));
  }
}
