// A workgroup for each token and head. With APPEND it stores the keys and values; without, it attends. For that each
// thread scores one key of a batch, and then mixes the batch's values in its own columns. Bound by the latency of memory.

#include vector
#include reduce
#read qkv: Vector
#read positions: u32
#read slots: u32
#write cache: Vector
#write y: Vector
#parameter heads: u32
#parameter key_heads: u32
#parameter head_size: u32
#parameter scale: f32
#parameter length: u32
#parameter slot_count: u32
#parameter capacity: u32

const THREADS = 64u;

var<workgroup> visible: u32;
var<workgroup> weights: array<f32, THREADS>;

fn run(group: u32, thread: u32) {
  let token = group / p.heads;
  let head = group % p.heads;
  let sharing = p.heads / p.key_heads;
  let row = token * (p.heads + 2u * p.key_heads) * p.head_size;
  let key_width = p.key_heads * p.head_size;
  let key_column = head / sharing * p.head_size;
  let slot = slots[token / p.length];
  let keys = 2u * slot * p.capacity * key_width + key_column;
  let is_padding = slot >= p.slot_count || positions[token] >= p.capacity;

#if APPEND
  let new_keys = row + p.heads * p.head_size + key_column;
  for (var d = thread; d < p.head_size && !is_padding && head % sharing == 0u; d += THREADS) {
    store_cache(keys + 2u * positions[token] * key_width + d, load_qkv(new_keys + d));
    store_cache(keys + (2u * positions[token] + 1u) * key_width + d, load_qkv(new_keys + key_width + d));
  }
#else
  if thread == 0u {
    visible = select(positions[token] + 1u, 0u, is_padding);
  }
  let count = workgroupUniformLoad(&visible);
  let query = row + head * p.head_size;
  let columns = thread + THREADS * vec4u(0u, 1u, 2u, 3u);
  var mixed = vec4f();
  var top = LOWEST;
  var sum = 0.0;
  for (var first = 0u; first < count; first += THREADS) {
    let key = min(first + thread, count - 1u);
    var score = 0.0;
    for (var d = 0u; d < p.head_size; d++) {
      score = fma(load_qkv(query + d), load_cache(keys + 2u * key * key_width + d), score);
    }
    score *= p.scale;
    let new_top = max(top, workgroup_max(score, thread));
    let weight = select(0.0, exp(score - new_top), key == first + thread);
    weights[thread] = weight;
    sum = sum * exp(top - new_top) + workgroup_sum(weight, thread);
    mixed *= exp(top - new_top);
    top = new_top;
    for (var other = 0u; other < min(THREADS, count - first); other++) {
#for i 4
      if columns[{i}] < p.head_size {
        mixed[{i}] += weights[other] * load_cache(keys + (2u * (first + other) + 1u) * key_width + columns[{i}]);
      }
#end
    }
  }
#for i 4
  if columns[{i}] < p.head_size {
    store_y(group * p.head_size + columns[{i}], select(mixed[{i}] / sum, 0.0, is_padding));
  }
#end
#end
}
