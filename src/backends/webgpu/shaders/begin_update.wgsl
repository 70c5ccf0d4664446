// Counts a step, unless it is skipped, and works out its coefficients.

#include update_scratch
#read factor: f32
#read found_inf: f32
#read lr: f32
#write count: u32
#parameter lr_factor: f32
#parameter log_beta1: f32
#parameter log_beta2: f32
#parameter epsilon: f32
#parameter raw_epsilon: u32

const THREADS = 1u;

// 1 − beta^t. While that is small the subtraction would lose most digits, so a series stands in.
fn correction(log_beta: f32, t: u32) -> f32 {
  let exponent = max(f32(t) * log_beta, -80.0);
  if exponent < -0.5 {
    return 1.0 - exp(exponent);
  }
  var series = 1.0;
  for (var term = 9.0; term > 1.0; term -= 1.0) {
    series = 1.0 + series * exponent / term;
  }
  return -exponent * series;
}

fn run(group: u32, thread: u32) {
  let skipped = found_inf[0] != 0.0;
  scratch[SKIPPED] = f32(skipped);
  scratch[FACTOR] = factor[0];
  scratch[LR] = lr[0] * p.lr_factor;
#if count
  let t = count[0] + 1u;
  if !skipped {
    count[0] = t;
  }
  let v_gain = inverseSqrt(correction(p.log_beta2, t));
  scratch[IS_FIRST] = f32(t == 1u);
  scratch[M_GAIN] = 1.0 / correction(p.log_beta1, t);
  scratch[V_GAIN] = v_gain;
  scratch[EPSILON] = p.epsilon * select(1.0, v_gain, p.raw_epsilon != 0u);
#end
}
