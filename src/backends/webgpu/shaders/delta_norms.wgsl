// The normalization of the delta rule's queries and keys, as pairs (q, k).

#include delta_records
#include reduce
#read qkv: Vector
#parameter epsilon: f32

fn raw_pair(starts: vec3u, i: u32) -> vec2f { return vec2f(load_qkv(starts.x + i), load_qkv(starts.y + i)); }

// 1 / their lengths. All threads must call it.
fn inverse_lengths(starts: vec3u, thread: u32) -> vec2f {
  var squares = vec2f();
  for (var i = thread; i < p.key_size; i += THREADS) {
    let pair = raw_pair(starts, i);
    squares += pair * pair;
  }
  return inverseSqrt(workgroup_sums(squares, thread) + p.epsilon);
}

fn final_lengths() -> vec2f { return vec2f(inverseSqrt(f32(p.key_size)), 1.0); }
