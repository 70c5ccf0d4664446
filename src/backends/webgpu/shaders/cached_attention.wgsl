// A workgroup for each token and head, which appends the token's keys and values, attends, or both. It takes its own
// token from qkv, so a sequence of one token needs nothing that another workgroup stores. Each thread scores one key of
// a batch; then teams, with a thread for each Vector of a head, share out the batch's values. Bound by the latency of
// memory, so loads go four at a time.

#include vector
#include reduce
#read qkv: Vector
#read positions: u32
#read slots: u32
// A piece of the cache. This dispatch serves the slots that start in it, the last of which may end in the next.
#write cache: Vector
#write next_piece: Vector
#write y: Vector
#parameter first_row: u32
#parameter piece_rows: u32
#parameter heads: u32
#parameter kv_heads: u32
#parameter vectors: u32
#parameter scale: f32
#parameter length: u32
#parameter slot_count: u32
#parameter capacity: u32
#parameter appends: u32
#parameter attends: u32

const THREADS = 256u;

var<workgroup> place: vec2u;
var<workgroup> query: array<Vector, THREADS>;
var<workgroup> weights: array<f32, THREADS>;
var<workgroup> mixtures: array<Vector, THREADS>;

fn cached(row: u32, column: u32) -> Vector {
  let stride = 2u * p.kv_heads * p.vectors;
#if next_piece
  if row >= p.piece_rows {
    return load_next_piece((row - p.piece_rows) * stride + column);
  }
#end
  return load_cache(row * stride + column);
}

fn append(row: u32, column: u32, value: Vector) {
  let stride = 2u * p.kv_heads * p.vectors;
#if next_piece
  if row >= p.piece_rows {
    store_next_piece((row - p.piece_rows) * stride + column, value);
    return;
  }
#end
  store_cache(row * stride + column, value);
}

fn score_of(row: u32, keys: u32) -> f32 {
  var sum = Vector();
  for (var first = 0u; first < p.vectors; first += 4u) {
#for i 4
    let n{i} = min(first + {i}u, p.vectors - 1u);
    sum += select(Vector(), query[n{i}] * cached(row, keys + n{i}), n{i} == first + {i}u);
#end
  }
  return total(sum);
}

// One team's share of a batch of `count` weighted values.
fn mixture_of(first_row: u32, count: u32, column: u32, team: u32, teams: u32) -> Vector {
  var sum = Vector();
  for (var first = team; first < count; first += 4u * teams) {
#for i 4
    let key{i} = min(first + {i}u * teams, count - 1u);
    sum += select(Vector(), weights[key{i}] * cached(first_row + key{i}, column), key{i} == first + {i}u * teams);
#end
  }
  return sum;
}

fn run(group: u32, thread: u32) {
  let token = group / p.heads;
  let head = group % p.heads;
  if thread == 0u {
    place = vec2u(slots[token / p.length], positions[token]);
  }
  let own_place = workgroupUniformLoad(&place);
  let position = own_place.y;
  let slot_row = own_place.x * p.capacity - p.first_row;
  if own_place.x >= p.slot_count || position >= p.capacity {
    if thread < p.vectors {
      store_y(group * p.vectors + thread, Vector());
    }
    return;
  }
  if slot_row >= p.piece_rows {
    return;
  }

  let sharing = p.heads / p.kv_heads;
  let keys = head / sharing * p.vectors;
  let values = keys + p.kv_heads * p.vectors;
  var own_score = 0.0;
  var mixed = Vector();
  if thread < p.vectors {
    let queries = token * (p.heads + 2u * p.kv_heads) * p.vectors + thread;
    let key = load_qkv(queries + p.heads * p.vectors + keys);
    mixed = load_qkv(queries + p.heads * p.vectors + values);
    query[thread] = load_qkv(queries + head * p.vectors) * p.scale;
    own_score = total(query[thread] * key);
    if p.appends != 0u && head % sharing == 0u {
      append(slot_row + position, keys + thread, key);
      append(slot_row + position, values + thread, mixed);
    }
  }
  if p.attends == 0u {
    return;
  }

  let teams = THREADS / p.vectors;
  let team = thread / p.vectors;
  var top = workgroup_sum(own_score, thread);
  var sum = 1.0;
  for (var first = 0u; first < position; first += THREADS) {
    let count = min(position - first, THREADS);
    var score = LOWEST;
    if thread < count {
      score = score_of(slot_row + first + thread, keys);
    }
    let new_top = max(top, workgroup_max(score, thread));
    let weight = select(0.0, exp(score - new_top), thread < count);
    weights[thread] = weight;
    sum = sum * exp(top - new_top) + workgroup_sum(weight, thread);
    mixed *= exp(top - new_top);
    top = new_top;
    if team < teams {
      mixed += mixture_of(slot_row + first, count, values + thread % p.vectors, team, teams);
    }
  }

  mixtures[thread] = mixed;
  workgroupBarrier();
  if thread < p.vectors {
    for (var other = 1u; other < min(teams, position); other++) {
      mixed += mixtures[other * p.vectors + thread];
    }
    store_y(group * p.vectors + thread, mixed / sum);
  }
}
