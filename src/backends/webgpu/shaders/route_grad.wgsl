// A workgroup for each token, whose first threads each have one of its choices. Bound by latency.

#include vector
#include reduce
#read probabilities: f32
#read chosen: u32
#read dweights: f32
#read dprobabilities: f32
#write dlogits: Vector
#parameter experts: u32
#parameter top_k: u32
#parameter normalizes: u32

var<workgroup> dp: array<f32, MOST_EXPERTS>;

fn run(token: u32, thread: u32) {
  let start = token * p.experts;
  for (var e = thread; e < p.experts; e += THREADS) {
#if dprobabilities
    dp[e] = dprobabilities[start + e];
#else
    dp[e] = 0.0;
#end
  }
#if dweights
  let choice = token * p.top_k + min(thread, p.top_k - 1u);
  let expert = chosen[choice];
  let own = select(0.0, probabilities[start + expert], thread < p.top_k);
  let sums = select(vec2f(1.0, 0.0), workgroup_sums(vec2f(own, own * dweights[choice]), thread), p.normalizes != 0u);
  if thread < p.top_k {
    dp[expert] += (dweights[choice] - sums.y / sums.x) / sums.x;
  }
  workgroupBarrier();
#end
  var own_mean = 0.0;
  for (var e = thread; e < p.experts; e += THREADS) {
    own_mean += probabilities[start + e] * dp[e];
  }
  let mean = workgroup_sum(own_mean, thread);
  for (var e = thread; e < p.experts; e += THREADS) {
    store_dlogits(start + e, probabilities[start + e] * (dp[e] - mean));
  }
}
