// A workgroup owns keys, and goes through the heads that share them in order.

#include attention_backward

fn run(group: u32, thread: u32) {
  let own_heads = p.heads / p.kv_heads;
  let own_first = begin(group, thread, own_heads);
  let end = min(own_first + TILE - 1u + p.window, p.length);
  var dk = Sums();
  var dv = Sums();
  for (var done = 0u; done < own_heads; done++) {
    for (var first = own_first; first < end; first += TILE) {
      if first_tile_seen(first) > own_first {
        continue;
      }
      let scores = multiply(K, own_first, Q, first);
      let dps = multiply(V, own_first, DY, first);
      let queries = queries_from(first + own_column);
      let at = queries.at;
      let mean_dp = vec4f(mean_dps[at.x], mean_dps[at.y], mean_dps[at.z], mean_dps[at.w]);
      let gradients = differentiate(queries, own_first + own_row + EIGHTHS, scores, dps, mean_dp);
      dv = blend(dv, gradients.kept_probabilities, DY, first);
      dk = blend(dk, gradients.dscores, Q, first);
    }
    next_head();
  }
  store(K, own_first, dk);
  store(V, own_first, dv);
}
