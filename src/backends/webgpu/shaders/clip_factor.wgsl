// From the partial sums of squares to GradientClip's outputs. One workgroup; bound by latency.

#include reduce
#include finite
#include unscale
#read squares: u32
#write factor: f32
#write norm: u32
#write found_inf: f32
#parameter count: u32
#parameter max_norm: f32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  var own = vec2f();
  for (var i = thread; i < p.count; i += THREADS) {
    own += select(vec2f(0.0, 1.0), vec2f(bitcast<f32>(squares[i]), 0.0), is_finite(squares[i]));
  }
  let sums = workgroup_sums(own, thread);
  if thread > 0u {
    return;
  }
  let overflowed = unscale_factor() < 0.0 || sums.y > 0.0 || !is_finite(bitcast<u32>(sums.x));
  let size = sqrt(sums.x);
  let clips = p.max_norm > 0.0 && !overflowed && size > p.max_norm;
  factor[0] = select(1.0, p.max_norm / (size + 1e-6), clips) * unscale_factor();
  norm[0] = select(bitcast<u32>(size), INFINITY_BITS, overflowed);
  found_inf[0] = f32(overflowed);
}
