// What the two halves of the backward pass share. One owns queries and the other keys: that costs the scores twice, but
// needs no atomics. mean_dps holds each query's Σ p · dp, which is dy · y.

#include attention_tiles
#read log_sums: f32
#read y: Vector
#read dy: Vector
#write dqkv: Vector
#write mean_dps: f32

fn element(source: u32, at: u32) -> StoredVector {
  if source == Y {
    return stored_y(at);
  }
  if source == DY {
    return stored_dy(at);
  }
  return stored_qkv(at);
}

fn put(at: u32, value: Vector) { store_dqkv(at, value); }

// Both have a row for each key and a column for each query.
struct Gradients {
  kept_probabilities: mat4x4f,
  dscores: mat4x4f,
}

// `scores` are k · q and `dps` are v · dy.
fn differentiate(queries: Queries, keys: vec4u, scores: mat4x4f, dps: mat4x4f, mean_dp: vec4f) -> Gradients {
  let at = queries.at;
  let log_sum = vec4f(log_sums[at.x], log_sums[at.y], log_sums[at.z], log_sums[at.w]);
  var result = Gradients();
#for j 4
  {
    let probability = select(vec4f(), exp(scores[{j}] * p.scale - log_sum), sees(queries, keys[{j}]));
    let factor = dropout_factors(queries.mask, vec4u(keys[{j}]));
    result.kept_probabilities[{j}] = probability * factor;
    result.dscores[{j}] = p.scale * probability * (dps[{j}] * factor - mean_dp);
  }
#end
  return result;
}
