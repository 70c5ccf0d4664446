// Rotary or, with BACK, its gradient. A thread for each pair of a row of qkv. Bound by memory.

#include vector
#include rope
#read positions: i32
#read lengths: i32
#if BACK
#read qkv: Vector
#write queries: Vector
#write keys: Vector
#write values: Vector
#else
#read queries: Vector
#read keys: Vector
#read values: Vector
#write qkv: Vector
#end
#parameter count: u32
#parameter width: u32
#parameter kv_width: u32
// As in op::HeadPairs.
#parameter head_pairs: u32
#parameter rotated_pairs: u32
#parameter scale: f32
#parameter original_context: i32
#parameter query_growth: f32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let index = group * THREADS + thread;
  if index >= p.count {
    return;
  }
  let pair = index % p.head_pairs;
  let turns = pair < p.rotated_pairs;
  let in_qkv = 2u * index - pair + select(vec2u(p.rotated_pairs, p.head_pairs), vec2u(0u, p.rotated_pairs), turns);
  let row_length = p.width + 2u * p.kv_width;
  let token = in_qkv.x / row_length;
  let columns = in_qkv - token * row_length;
  let is_query = columns.x < p.width;

  let position = max(positions[token], 0);
  var is_long = position >= p.original_context;
#if lengths
  is_long = is_long || lengths[token] > p.original_context;
#end
  let growth = select(0.0, p.query_growth * log(1.0 + f32(position / p.original_context)), is_query);
  let by = cos_sin_at(pair + select(0u, p.head_pairs, is_long), u32(position)) * select(1.0, p.scale * (1.0 + growth), turns);

  let is_value = columns.x >= p.width + p.kv_width;
  let in_keys = token * p.kv_width + columns - p.width - select(0u, p.kv_width, is_value);
  let at = select(in_keys, token * p.width + columns, is_query);
#if BACK
  let gradient = vec2f(load_qkv(in_qkv.x), load_qkv(in_qkv.y));
  let rotated = rotate(gradient, vec2f(by.x, -by.y));
#for i 2
  if is_query {
    store_queries(at[{i}], rotated[{i}]);
  } else if is_value {
    store_values(at[{i}], gradient[{i}]);
  } else {
    store_keys(at[{i}], rotated[{i}]);
  }
#end
#else
  var result: vec2f;
  if is_query {
    result = rotate(vec2f(load_queries(at.x), load_queries(at.y)), by);
  } else if is_value {
    result = vec2f(load_values(at.x), load_values(at.y));
  } else {
    result = rotate(vec2f(load_keys(at.x), load_keys(at.y)), by);
  }
  store_qkv(in_qkv.x, result.x);
  store_qkv(in_qkv.y, result.y);
#end
}
