// Clipping, decay and the update in one pass, over each row of the table; see optimizer.cpp. Bound by memory.

#read table: u32
#read gradient: f32
#read verdict: f32
#read rate: f32
#read count: u32
#write weight: f32
#write m: f32
#write v: f32
#parameter beta1: f32
#parameter beta2: f32
#parameter rest1: f32
#parameter rest2: f32
#parameter log_beta1: f32
#parameter log_beta2: f32
#parameter epsilon: f32

const THREADS = 256u;

// 1 − beta^t. While that is small the subtraction would lose most digits, so a series stands in.
fn correction(log_beta: f32) -> f32 {
  let exponent = max(f32(count[0]) * log_beta, -80.0);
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
  if verdict[1] != 0.0 {
    return;
  }
  let row = 6u * group;
  let elements = table[row];
  let kept = 1.0 - rate[0] * bitcast<f32>(table[row + 1u]);
  let starts = vec4u(table[row + 2u], table[row + 3u], table[row + 4u], table[row + 5u]);
  let clip = verdict[0];
  let step_size = rate[0] / correction(p.log_beta1);
  let root_correction = inverseSqrt(correction(p.log_beta2));
  for (var i = thread; i < elements; i += THREADS) {
    let at = starts + i;
    let old = weight[at.x];
    let g = clip * gradient[at.y];
    let first = p.beta1 * m[at.z] + p.rest1 * g;
    let second = p.beta2 * v[at.w] + p.rest2 * g * g;
    m[at.z] = first;
    v[at.w] = second;
    weight[at.x] = old * kept - step_size * first / (sqrt(second) * root_correction + p.epsilon);
  }
}
