#include attention_backward

fn run(group: u32, thread: u32) {
  let own_first = begin(group, thread);
  var dk = Sums();
  var dv = Sums();
  for (var first = own_first; first < p.length; first += TILE) {
    let scores = multiply(K, own_first, Q, first);
    let dps = multiply(V, own_first, DY, first);
    let queries = queries_from(first + own_column);
    let at = queries.at;
    let mean_dp = vec4f(mean_dps[at.x], mean_dps[at.y], mean_dps[at.z], mean_dps[at.w]);
    let gradients = differentiate(queries, own_first + own_row + EIGHTHS, scores, dps, mean_dp);
    dv = blend(dv, gradients.kept_probabilities, DY, first);
    dk = blend(dk, gradients.dscores, Q, first);
  }
  store(K, own_first, dk);
  store(V, own_first, dv);
}
