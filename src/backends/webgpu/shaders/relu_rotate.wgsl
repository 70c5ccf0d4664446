// ReluRotate or, with dkeys, its gradient. A workgroup for each token, and a thread for a pair at a time. Bound by memory.

#include vector
#include reduce
#read u: Vector
#read positions: i32
#read dkeys: Vector
#write result: Vector
#write fired: f32
// The low and the high half of each entry of core/rotation.h.
#read table: vec2u
#parameter pairs: u32
#parameter head_pairs: u32
#parameter accumulate: u32

const THREADS = 256u;
const RADIANS_PER_STEP = 6.283185307179586 / 4294967296.0;

// The top 32 bits of a · b, or up to 2 less.
fn high_product(a: u32, b: u32) -> u32 {
  return (a >> 16u) * (b >> 16u) + (((a >> 16u) * (b & 0xffffu)) >> 16u) + (((a & 0xffffu) * (b >> 16u)) >> 16u);
}

// For an angle in 2^-32 of a turn. WGSL's own need only be good to 2^-11, so these are series, from the nearest quarter.
fn cosine_and_sine(angle: u32) -> vec2f {
  let quarters = (angle + (1u << 29u)) >> 30u;
  let x = f32(bitcast<i32>(angle - (quarters << 30u))) * RADIANS_PER_STEP;
  var series = vec2f(1.0);
#for i 5
  series = 1.0 - series * (x * x) * (1.0 / (vec2f(9 - 2 * {i}, 11 - 2 * {i}) * (10 - 2 * {i})));
#end
  let near = series * vec2f(1.0, x);
  let turned = select(near, vec2f(-near.y, near.x), (quarters & 1u) != 0u);
  return select(turned, -turned, quarters >= 2u);
}

fn turn(pair: vec2f, by: vec2f) -> vec2f { return pair * by.x + vec2f(-pair.y, pair.x) * by.y; }

fn run(token: u32, thread: u32) {
  let position = positions[token];
  var firing = vec2f();
  for (var pair = thread; pair < p.pairs; pair += THREADS) {
    let at = 2u * (token * p.pairs + pair);
    let rate = table[pair % p.head_pairs];
    let by = cosine_and_sine(rate.y * u32(position) + high_product(rate.x, u32(position)));
    let excitation = vec2f(load_u(at), load_u(at + 1u));
    let fires = excitation > vec2f();
    firing += vec2f(fires);
#if dkeys
    var value = select(vec2f(), turn(vec2f(load_dkeys(at), load_dkeys(at + 1u)), vec2f(by.x, -by.y)), fires);
#else
    var value = turn(select(excitation, vec2f(), excitation < vec2f()), by);
#end
    value = select(value, vec2f(), position < 0);
    if p.accumulate != 0u {
      value += vec2f(load_result(at), load_result(at + 1u));
    }
    store_result(at, value.x);
    store_result(at + 1u, value.y);
  }
#if fired
  let count = workgroup_sum(firing.x + firing.y, thread);
  if thread == 0u {
    fired[token] = count / f32(2u * p.pairs);
  }
#end
}
