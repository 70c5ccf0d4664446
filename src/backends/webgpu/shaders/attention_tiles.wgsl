// What the attention shaders share. A workgroup of 8 × 8 threads owns TILE tokens of one head, and walks over the tiles
// that they see or are seen by, so the scores are never stored. Heads pass through workgroup memory TILE columns at a
// time, so that any size fits; a workgroup produces CHUNKS such chunks, and larger heads get several workgroups. A thread
// holds every eighth row and column of the scores. Bound by f32 arithmetic and by workgroup memory.

#include vector
#include blocks
#include dropout
#read qkv: Vector
#read positions: i32
#parameter heads: u32
#parameter kv_heads: u32
#parameter length: u32
// No more than the length.
#parameter window: u32
#parameter head_size: u32
#parameter scale: f32

const THREADS = 64u;
const TILE = 32u;
// Eight quads, and one more so that rows start in different banks.
const PITCH = 9u;
const EIGHTHS = vec4u(0u, 8u, 16u, 24u);

// Where a tile is read from, or which part of dqkv it is written to.
const Q = 0u;
const K = 1u;
const V = 2u;
const Y = 3u;
const DY = 4u;

// For each chunk that the workgroup produces, a quad of columns in each of the thread's rows.
alias Sums = array<mat4x4f, CHUNKS>;

var<workgroup> left: array<vec4f, TILE * PITCH>;
var<workgroup> right: array<vec4f, TILE * PITCH>;
var<workgroup> of_threads: array<vec4f, THREADS>;
var<workgroup> tile_first_keys: array<vec4u, 8>;

var<private> own_row: u32;
var<private> own_column: u32;
var<private> first_chunk: u32;
var<private> head: u32;
var<private> kv_head: u32;
var<private> first_token: u32;
// Of the head's entries in log_sums.
var<private> first_query: u32;

// Returns the first token of the workgroup's own tile, within its sequence. The workgroup has `own_heads` heads of
// queries, and starts with the first.
fn begin(workgroup_index: u32, thread: u32, own_heads: u32) -> u32 {
  let slabs = ceil_div(p.head_size, CHUNKS * TILE);
  let group = workgroup_index / slabs;
  first_chunk = workgroup_index % slabs * CHUNKS;
  let tiles = ceil_div(p.length, TILE);
  own_row = thread / 8u;
  own_column = thread % 8u;
  let of_all_heads = group / tiles * own_heads;
  head = of_all_heads % p.heads;
  kv_head = head * p.kv_heads / p.heads;
  first_token = of_all_heads / p.heads * p.length;
  first_query = of_all_heads * p.length;
  return group % tiles * TILE;
}

// Within a group.
fn next_head() {
  head++;
  first_query += p.length;
}

fn index_of(source: u32, t: u32, column: u32) -> u32 {
  let row_heads = select(p.heads + 2u * p.kv_heads, p.heads, source >= Y);
  let own = select(head, p.heads + select(0u, p.kv_heads, source == V) + kv_head, source == K || source == V);
  return (((first_token + t) * row_heads + own) * p.head_size + column) / LANES;
}

// Each shader defines `element(source, at)` and `put(at, value)` for the tensors that it has.
fn fetch_quad(source: u32, t: u32, column: u32) -> vec4<Stored> {
  var quad = vec4<Stored>();
#if VECTORIZED
  if t < p.length && column < p.head_size {
    quad = element(source, index_of(source, t, column));
  }
#else
  for (var lane = 0u; lane < 4u && t < p.length && column + lane < p.head_size; lane++) {
    quad[lane] = element(source, index_of(source, t, column + lane));
  }
#end
  return quad;
}

// Converted only once all four loads are on their way.
fn fetch(source: u32, first: u32, chunk: u32) -> mat4x4f {
  return mat4x4f(mat4x4<Stored>(
#for i 4
    fetch_quad(source, first + own_row + EIGHTHS[{i}], chunk * TILE + 4u * own_column),
#end
  ));
}

fn store_quad(source: u32, t: u32, column: u32, quad: vec4f) {
  for (var lane = 0u; lane < 4u && t < p.length && column + lane < p.head_size; lane += LANES) {
#if VECTORIZED
    put(index_of(source, t, column), quad);
#else
    put(index_of(source, t, column + lane), quad[lane]);
#end
  }
}

fn store(source: u32, first: u32, sums: Sums) {
#for chunk CHUNKS
#for i 4
  store_quad(source, first + own_row + EIGHTHS[{i}], (first_chunk + {chunk}u) * TILE + 4u * own_column, sums[{chunk}][{i}]);
#end
#end
}

fn stage_left(block: mat4x4f) {
#for i 4
  left[(own_row + EIGHTHS[{i}]) * PITCH + own_column] = block[{i}];
#end
}

fn stage_right(block: mat4x4f) {
#for i 4
  right[(own_row + EIGHTHS[{i}]) * PITCH + own_column] = block[{i}];
#end
}

// A quad of every eighth row.
fn left_block(row: u32, quad: u32) -> mat4x4f {
  let at = (row + EIGHTHS) * PITCH + quad;
  return mat4x4f(left[at.x], left[at.y], left[at.z], left[at.w]);
}

fn right_block(row: u32, quad: u32) -> mat4x4f {
  let at = (row + EIGHTHS) * PITCH + quad;
  return mat4x4f(right[at.x], right[at.y], right[at.z], right[at.w]);
}

// The dot products of the thread's rows of one tile with its columns' rows of another.
fn multiply(row_source: u32, first_row: u32, column_source: u32, first_column: u32) -> mat4x4f {
  var products = mat4x4f();
  for (var chunk = 0u; chunk * TILE < p.head_size; chunk++) {
    let rows = fetch(row_source, first_row, chunk);
    let columns = fetch(column_source, first_column, chunk);
    workgroupBarrier();
    stage_left(rows);
    stage_right(columns);
    workgroupBarrier();
    let quads = min(ceil_div(p.head_size - chunk * TILE, 4u), 8u);
    for (var quad = 0u; quad < quads; quad++) {
      products = add_outers(products, transpose(left_block(own_row, quad)), transpose(right_block(own_column, quad)));
    }
  }
  return products;
}

// sums + weights · a tile, for weights that are laid out like the result of `multiply`.
fn blend(sums: Sums, weights: mat4x4f, source: u32, first: u32) -> Sums {
  let quads = min(p.length - first, 8u);
  var result = sums;
#for chunk CHUNKS
  {
    let values = fetch(source, first, first_chunk + {chunk}u);
    workgroupBarrier();
    if {chunk} == 0 {
      stage_left(weights);
    }
    stage_right(values);
    workgroupBarrier();
    for (var quad = 0u; quad < quads; quad++) {
      result[{chunk}] = add_outers(result[{chunk}], transpose(left_block(own_row, quad)), right_block(quad, own_column));
    }
  }
#end
  return result;
}

// The sum or the maximum, for each of the thread's rows, over the eight threads that share them.
fn across_rows(own: vec4f, is_max: bool) -> vec4f {
  workgroupBarrier();
  of_threads[8u * own_row + own_column] = own;
  workgroupBarrier();
  var result = of_threads[8u * own_row];
  for (var other = 1u; other < 8u; other++) {
    let next = of_threads[8u * own_row + other];
    result = select(result + next, max(result, next), is_max);
  }
  return result;
}

// Four queries, one in each lane.
struct Queries {
  t: vec4u,
  // Where they are in log_sums. Those past the end borrow the last one's place.
  at: vec4u,
  first_key: vec4u,
  mask: DropoutRows,
}

fn queries_from(first: u32) -> Queries {
  let t = first + EIGHTHS;
  let inside = min(t, vec4u(p.length - 1u));
  var earlier_keys = min(inside, vec4u(p.window - 1u));
#if positions
#for i 4
  earlier_keys[{i}] = min(earlier_keys[{i}], u32(max(positions[first_token + inside[{i}]], 0)));
#end
#end
  let first_key = inside - earlier_keys;
  return Queries(t, first_query + inside, select(t + 1u, first_key, t == inside), dropout_rows(first_token + t, head));
}

// The start of the first tile that any query of a tile sees. All threads must call it.
fn first_tile_seen(first: u32) -> u32 {
#if positions
  if own_row == 0u {
    tile_first_keys[own_column] = queries_from(first + own_column).first_key;
  }
  let first_keys = workgroupUniformLoad(&tile_first_keys);
  var least = vec4u(first);
#for i 8
  least = min(least, first_keys[{i}]);
#end
  return min(min(least.x, least.y), min(least.z, least.w)) / TILE * TILE;
#else
  return (first - min(first, p.window - 1u)) / TILE * TILE;
#end
}

fn sees(queries: Queries, key: u32) -> vec4<bool> { return (queries.first_key <= vec4u(key)) & (vec4u(key) <= queries.t); }
