// A workgroup for each token. An expert's rank is the number of those that beat it. Bound by latency.

#include vector
#include finite
#include reduce
#read logits: Vector
#write weights: f32
#write probabilities: f32
#write picks: f32
#write chosen: u32
#parameter experts: u32
#parameter top_k: u32
#parameter normalizes: u32

var<workgroup> keys: array<i32, MOST_EXPERTS>;
var<workgroup> best: array<u32, THREADS>;

// In the order of the logits, with both zeros alike and NaN as -∞.
fn key_of(bits: u32) -> i32 {
  let magnitude = i32(min(magnitude_bits(bits), INFINITY_BITS));
  return select(magnitude, -magnitude, bits > INFINITY_BITS);
}

fn run(token: u32, thread: u32) {
  let start = token * p.experts;
  var own_top = load_logits(start);
  for (var e = thread; e < p.experts; e += THREADS) {
    let logit = load_logits(start + e);
    keys[e] = key_of(bitcast<u32>(logit));
    own_top = max(own_top, logit);
  }
  let top = workgroup_max(own_top, thread);
  var own_sum = 0.0;
  for (var e = thread; e < p.experts; e += THREADS) {
    own_sum += exp(load_logits(start + e) - top);
  }
  let sum = workgroup_sum(own_sum, thread);

  for (var e = thread; e < p.experts; e += THREADS) {
    var rank = 0u;
    for (var other = 0u; other < p.experts; other++) {
      rank += u32(keys[other] + i32(other < e) > keys[e]);
    }
    if rank < p.top_k {
      best[rank] = e;
    }
    probabilities[start + e] = exp(load_logits(start + e) - top) / sum;
#if picks
    picks[start + e] = f32(rank < p.top_k);
#end
  }
  workgroupBarrier();

  let expert = best[min(thread, p.top_k - 1u)];
  let weight = select(0.0, exp(load_logits(start + expert) - top) / sum, thread < p.top_k);
  let divisor = select(1.0, workgroup_sum(weight, thread), p.normalizes != 0u);
  if thread < p.top_k {
    chosen[token * p.top_k + thread] = expert;
    weights[token * p.top_k + thread] = weight / divisor;
  }
}
