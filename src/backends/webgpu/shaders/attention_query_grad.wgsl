#include attention_backward

fn run(group: u32, thread: u32) {
  let own_first = begin(group, thread, 1u);
  let queries = queries_from(own_first + own_row);
  var mean_dp = vec4f();
  for (var chunk = 0u; chunk * TILE < p.head_size; chunk++) {
    let outputs = fetch(Y, own_first, chunk);
    let gradients = fetch(DY, own_first, chunk);
#for i 4
    mean_dp[{i}] += dot(outputs[{i}], gradients[{i}]);
#end
  }
  mean_dp = across_rows(mean_dp, false);
#for i 4
  if first_chunk == 0u && own_column == 0u && queries.t[{i}] < p.length {
    mean_dps[queries.at[{i}]] = mean_dp[{i}];
  }
#end

  var dq = Sums();
  for (var first_key = first_tile_seen(own_first); first_key <= own_first; first_key += TILE) {
    let scores = transpose(multiply(Q, own_first, K, first_key));
    let dps = transpose(multiply(DY, own_first, V, first_key));
    let gradients = differentiate(queries, first_key + own_column + EIGHTHS, scores, dps, mean_dp);
    dq = blend(dq, transpose(gradients.dscores), K, first_key);
  }
  store(Q, own_first, dq);
}
