// A workgroup computes TILE_M × TILE_N sums, and each thread keeps BLOCKS_M × BLOCKS_N blocks of them in registers.
// Bound by f32 arithmetic: DEPTH terms of both operands at a time wait in workgroup memory, as quads along m and n,
// while the next ones are already on their way from memory. A batch is one head of one sequence, and takes
// k_per_batch terms. With split-K, the heads are its parts, and start k_per_head terms apart.

#include blocks
#include matmul_epilogue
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

const DEPTH = 16u;
const QUADS_M = TILE_M / 4u;
const QUADS_N = TILE_N / 4u;
const THREADS_M = QUADS_M / BLOCKS_M;
const THREADS_N = QUADS_N / BLOCKS_N;

var<workgroup> staged: array<vec4f, DEPTH * (QUADS_M + QUADS_N)>;

// The quads of a come before those of b. The xor spreads the stores of a transposed block over the memory's banks.
fn staged_at(k_block: u32, k: u32, quad: u32) -> u32 {
  return (4u * k_block + k) * (QUADS_M + QUADS_N) + (quad ^ (2u * k_block));
}

// The operands are fetched in blocks, numbered through a and then through b, each in the order of its memory.
struct Place {
  in_b: bool,
  runs_along_k: bool,
  quad: u32,
  k_block: u32,
}

fn place_of(block: u32) -> Place {
  let in_b = block >= TILE_M;
  let index = select(block, block - TILE_M, in_b);
  if select(TRANSPOSE_A == 0u, TRANSPOSE_B == 1u, in_b) {
    return Place(in_b, true, index / 4u, index % 4u);
  }
  return Place(in_b, false, select(index % QUADS_M, index % QUADS_N, in_b), select(index / QUADS_M, index / QUADS_N, in_b));
}

fn element(in_b: bool, at: u32) -> StoredVector {
  if in_b {
    return stored_b(at);
  }
  return stored_a(at);
}

// Four elements of a stored row, and zeros from `end` on. Both are (row, column).
fn fetch_quad(in_b: bool, starts: vec2u, first: vec2u, end: vec2u) -> vec4<Stored> {
  let at = select(starts.x, starts.y, in_b) + first.x * select(p.a_stride, p.b_stride, in_b) + first.y;
  var quad = vec4<Stored>();
#if VECTORIZED
  if all(first < end) {
    quad = element(in_b, at / 4u);
  }
#else
#for lane 4
  if all(first + vec2u(0u, {lane}u) < end) {
    quad[{lane}] = element(in_b, at + {lane}u);
  }
#end
#end
  return quad;
}

// A block stays as it was stored until it is staged: to convert it here would be to wait for it.
fn fetch(block: u32, starts: vec2u, corner: vec2u, k: u32, k_end: u32) -> mat4x4<Stored> {
  let place = place_of(block);
  let across = vec2u(select(corner.x, corner.y, place.in_b) + 4u * place.quad, k + 4u * place.k_block);
  let limits = vec2u(select(p.m, p.n, place.in_b), select(0u, k_end, block < TILE_M + TILE_N));
  let first = select(across.yx, across, place.runs_along_k);
  let end = select(limits.yx, limits, place.runs_along_k);
  return mat4x4<Stored>(
#for row 4
    fetch_quad(place.in_b, starts, first + vec2u({row}u, 0u), end),
#end
  );
}

fn stage(block: u32, fetched: mat4x4f) {
  if block >= TILE_M + TILE_N {
    return;
  }
  let place = place_of(block);
  let quad = place.quad + select(0u, QUADS_M, place.in_b);
  let flipped = transpose(fetched);
#for k 4
  staged[staged_at(place.k_block, {k}u, quad)] = select(fetched[{k}], flipped[{k}], place.runs_along_k);
#end
}

fn finish_block(start: u32, first: vec2u, sums: mat4x4f) {
#for row 4
  if first.x + {row}u < p.m {
#if VECTORIZED
    if first.y < p.n {
      finish(start + (first.x + {row}u) * p.result_stride, first.y, sums[{row}]);
    }
#else
    for (var lane = 0u; lane < 4u && first.y + lane < p.n; lane++) {
      finish(start + (first.x + {row}u) * p.result_stride, first.y + lane, sums[{row}][lane]);
    }
#end
  }
#end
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
  let own = vec2u(thread / THREADS_N, thread % THREADS_N);

#for i BLOCKS_M
#for j BLOCKS_N
  var sums_{i}_{j} = mat4x4f();
#end
#end
#for f FETCHES
  var next_{f} = fetch(thread + {f}u * THREADS, starts, corner, k_first, k_end);
#end

  for (var k = k_first; k < k_end; k += DEPTH) {
    workgroupBarrier();
#for f FETCHES
    stage(thread + {f}u * THREADS, mat4x4f(next_{f}));
#end
    workgroupBarrier();
#for f FETCHES
    next_{f} = fetch(thread + {f}u * THREADS, starts, corner, k + DEPTH, k_end);
#end
    for (var k_block = 0u; k_block < DEPTH / 4u; k_block++) {
#for term 4
      {
#for j BLOCKS_N
        let right_{j} = staged[staged_at(k_block, {term}u, QUADS_M + own.y + {j}u * THREADS_N)];
#end
#for i BLOCKS_M
        let left_{i} = staged[staged_at(k_block, {term}u, own.x + {i}u * THREADS_M)];
#for j BLOCKS_N
        sums_{i}_{j} = add_outer(sums_{i}_{j}, left_{i}, right_{j});
#end
#end
      }
#end
    }
  }

#for i BLOCKS_M
#for j BLOCKS_N
  finish_block(result_start, corner + 4u * (own + vec2u({i}u * THREADS_M, {j}u * THREADS_N)), sums_{i}_{j});
#end
#end
}
