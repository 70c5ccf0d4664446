// Matmuls of strided matrices, a tile for each workgroup. A batch is one head of one sequence, and takes k_per_batch
// terms. With split-K, the heads are its parts, and start k_per_head terms apart.

#include matmul_tile
#parameter heads: u32
#parameter a_sequence: u32
#parameter a_head: u32
#parameter b_sequence: u32
#parameter b_head: u32
#parameter result_sequence: u32
#parameter result_head: u32
#parameter k_per_batch: u32
#parameter k_per_head: u32
#parameter triangle: u32
// The column or the term at which the first row meets the triangle's diagonal.
#parameter diagonal: i32

// See gemm/gemm.h.
const LOWER_RESULT = 1u;
const LOWER_A = 2u;
const UPPER_A = 3u;

fn element(in_b: bool, start: u32, row: u32, column: u32) -> StoredVector {
  let at = (start + row * select(p.a_stride, p.b_stride, in_b) + column) / LANES;
  if in_b {
    return stored_b(at);
  }
  return stored_a(at);
}

fn run(group: u32, thread: u32) {
  let tiles = vec2u(ceil_div(p.m, TILE_M), ceil_div(p.n, TILE_N));
  let corner = vec2u(group / tiles.y % tiles.x * TILE_M, group % tiles.y * TILE_N);
  let batch = group / (tiles.x * tiles.y);
  let sequence = batch / p.heads;
  let head = batch % p.heads;
  let starts =
    vec2u(p.a_start, p.b_start) + sequence * vec2u(p.a_sequence, p.b_sequence) + head * vec2u(p.a_head, p.b_head);
  let result_start = sequence * p.result_sequence + head * p.result_head;

  // Where the diagonal enters the tile's rows, and where it has left them.
  let crossing = vec2u(max(vec2i(0, i32(TILE_M)) + i32(corner.x) + p.diagonal, vec2i()));
  if p.triangle == LOWER_RESULT && corner.y >= crossing.y {
    return;
  }
  let k_first = select(head * p.k_per_head, crossing.x / DEPTH * DEPTH, p.triangle == UPPER_A);
  let k_end = min(select(k_first + p.k_per_batch, crossing.y, p.triangle == LOWER_A), p.k);
  multiply_tile(Tile(starts, result_start, corner, vec2u(p.m, p.n), k_first, k_end), thread);
}
