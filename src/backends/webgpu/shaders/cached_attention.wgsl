// A workgroup for each token and head, which appends the token's keys and values, attends, or both. It takes its own
// token from qkv, so a sequence of one token needs nothing that another workgroup stores. Each thread scores one key of
// a batch; then teams, with a thread for each Vector of a head, share out the batch's values. Bound by the latency of
// memory, so loads go four at a time.

#include vector
#include reduce
#read qkv: Vector
#read positions: u32
#read block_tables: u32
// A piece of the pool. This dispatch serves the rows that lie in it.
#write pool: Vector
// The running softmax from one piece to the next, for each workgroup: the mixed values, the top score and the sum.
#write carried: Vector
#write y: Vector
#parameter first_row: u32
#parameter piece_rows: u32
#parameter pool_rows: u32
#parameter heads: u32
#parameter kv_heads: u32
#parameter vectors: u32
#parameter scale: f32
#parameter length: u32
#parameter window: u32
#parameter table_blocks: u32
#parameter appends: u32
#parameter attends: u32

const THREADS = 256u;
const BLOCK_TOKENS = 64u;
const NOWHERE = 0xffffffffu;

var<workgroup> place: vec2u;
var<workgroup> query: array<Vector, THREADS>;
// Of a batch's keys. A row counts from the start of the piece.
var<workgroup> rows: array<u32, THREADS>;
var<workgroup> weights: array<f32, THREADS>;
var<workgroup> mixtures: array<Vector, THREADS>;

fn row_in_pool(token: u32, position: u32) -> u32 {
  let block = block_tables[token / p.length * p.table_blocks + position / BLOCK_TOKENS];
  return select(NOWHERE, block * BLOCK_TOKENS + position % BLOCK_TOKENS, block < p.pool_rows / BLOCK_TOKENS);
}

fn index_of(row: u32, column: u32) -> u32 { return row * 2u * p.kv_heads * p.vectors + column; }

fn score_of(row: u32, keys: u32) -> f32 {
  var sum = Vector();
  for (var first = 0u; first < p.vectors; first += 4u) {
#for i 4
    let n{i} = min(first + {i}u, p.vectors - 1u);
    sum += select(Vector(), query[n{i}] * load_pool(index_of(row, keys + n{i})), n{i} == first + {i}u);
#end
  }
  return total(sum);
}

// One team's share of a batch of `count` weighted values.
fn mixture_of(count: u32, column: u32, team: u32, teams: u32) -> Vector {
  var sum = Vector();
  for (var first = team; first < count; first += 4u * teams) {
#for i 4
    let key{i} = min(first + {i}u * teams, count - 1u);
    let row{i} = rows[key{i}];
    let value{i} = load_pool(index_of(min(row{i}, p.piece_rows - 1u), column));
    sum += select(Vector(), weights[key{i}] * value{i}, key{i} == first + {i}u * teams && row{i} < p.piece_rows);
#end
  }
  return sum;
}

fn run(group: u32, thread: u32) {
  let token = group / p.heads;
  let head = group % p.heads;
  if thread == 0u {
    place = vec2u(NOWHERE, positions[token]);
    if place.y / BLOCK_TOKENS < p.table_blocks {
      place.x = row_in_pool(token, place.y);
    }
  }
  let own_place = workgroupUniformLoad(&place);
  let position = own_place.y;
  let own_row = own_place.x - p.first_row;
  if own_place.x == NOWHERE {
    if thread < p.vectors {
      store_y(group * p.vectors + thread, Vector());
    }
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
    if p.appends != 0u && head % sharing == 0u && own_row < p.piece_rows {
      store_pool(index_of(own_row, keys + thread), key);
      store_pool(index_of(own_row, values + thread), mixed);
    }
  }
  if p.attends == 0u {
    return;
  }

  var top = workgroup_sum(own_score, thread);
  var sum = 1.0;
#if carried
  let carry = group * (p.vectors + 2u);
  if p.first_row > 0u {
    top = largest(load_carried(carry + p.vectors));
    sum = largest(load_carried(carry + p.vectors + 1u));
    if thread < p.vectors {
      mixed = load_carried(carry + thread);
    }
  }
  storageBarrier();
#end

  let teams = THREADS / p.vectors;
  let team = thread / p.vectors;
  for (var first = position - min(position, p.window - 1u); first < position; first += THREADS) {
    let count = min(position - first, THREADS);
    var row = NOWHERE;
    if thread < count {
      row = row_in_pool(token, first + thread) - p.first_row;
    }
    var score = LOWEST;
    if row < p.piece_rows {
      score = score_of(row, keys);
    }
    let new_top = max(top, workgroup_max(score, thread));
    let weight = select(0.0, exp(score - new_top), row < p.piece_rows);
    rows[thread] = row;
    weights[thread] = weight;
    sum = sum * exp(top - new_top) + workgroup_sum(weight, thread);
    mixed *= exp(top - new_top);
    top = new_top;
    if team < teams {
      mixed += mixture_of(count, values + thread % p.vectors, team, teams);
    }
  }

  mixtures[thread] = mixed;
  workgroupBarrier();
  if thread < p.vectors {
    for (var other = 1u; other < min(teams, position); other++) {
      mixed += mixtures[other * p.vectors + thread];
    }
    store_y(group * p.vectors + thread, mixed / sum);
#if carried
    store_carried(carry + thread, mixed);
    if thread == 0u {
      store_carried(carry + p.vectors, Vector(top));
      store_carried(carry + p.vectors + 1u, Vector(sum));
    }
#end
  }
}
