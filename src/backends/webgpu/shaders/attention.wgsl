// The forward pass, with an online softmax for each query.

#include attention_tiles
#write y: Vector
#write log_sums: f32

fn element(source: u32, at: u32) -> StoredVector { return stored_qkv(at); }
fn put(at: u32, value: Vector) { store_y(at, value); }

fn scale_rows(sums: Sums, factors: vec4f) -> Sums {
  var result = sums;
#for chunk CHUNKS
#for i 4
  result[{chunk}][{i}] *= factors[{i}];
#end
#end
  return result;
}

fn run(group: u32, thread: u32) {
  let own_first = begin(group, thread, 1u);
  let queries = queries_from(own_first + own_row);
  var mixed = Sums();
  var top = vec4f(LOWEST);
  var sum = vec4f();

  for (var first_key = first_tile_seen(own_first); first_key <= own_first; first_key += TILE) {
    let keys = first_key + own_column + EIGHTHS;
    var scores = transpose(multiply(Q, own_first, K, first_key)) * p.scale;
    var own_top = top;
#for j 4
    own_top = max(own_top, select(top, scores[{j}], sees(queries, keys[{j}])));
#end
    let new_top = across_rows(own_top, true);
    let shrink = exp(top - new_top);
    top = new_top;
    sum *= shrink;
#for j 4
    scores[{j}] = select(vec4f(), exp(scores[{j}] - top), sees(queries, keys[{j}]));
    sum += scores[{j}];
    scores[{j}] *= dropout_factors(queries.mask, vec4u(keys[{j}]));
#end
    mixed = blend(scale_rows(mixed, shrink), transpose(scores), V, first_key);
  }

  sum = across_rows(sum, false);
  store(Y, own_first, scale_rows(mixed, 1.0 / sum));
#for i 4
  if first_chunk == 0u && own_column == 0u && queries.t[{i}] < p.length {
    log_sums[queries.at[{i}]] = top[{i}] + log(sum[{i}]);
  }
#end
}
