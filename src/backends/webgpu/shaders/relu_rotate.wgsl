// ReluRotate or, with dkeys, its gradient. A workgroup for each token, and a thread for a pair at a time. Bound by memory.

#include vector
#include reduce
#include rope
#read u: Vector
#read positions: i32
#read dkeys: Vector
#write result: Vector
#write fired: f32
#parameter pairs: u32
#parameter head_pairs: u32
#parameter accumulate: u32

const THREADS = 256u;

fn run(token: u32, thread: u32) {
  let position = positions[token];
  var firing = vec2f();
  for (var pair = thread; pair < p.pairs; pair += THREADS) {
    let at = 2u * (token * p.pairs + pair);
    let by = cos_sin_at(pair % p.head_pairs, u32(position));
    let excitation = vec2f(load_u(at), load_u(at + 1u));
    let fires = excitation > vec2f();
    firing += vec2f(fires);
#if dkeys
    var value = select(vec2f(), rotate(vec2f(load_dkeys(at), load_dkeys(at + 1u)), vec2f(by.x, -by.y)), fires);
#else
    var value = rotate(select(excitation, vec2f(), excitation < vec2f()), by);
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
