// A workgroup computes TILE_M × TILE_N sums, and each thread keeps BLOCKS_M × BLOCKS_N blocks of them in registers.
// Bound by f32 arithmetic: DEPTH terms of both operands at a time wait in workgroup memory, as quads along m and n,
// while the next ones are already on their way from memory.
//
// The shader defines element(in_b, start, row, column), which reads a or b at a row and a column as they are stored.

#include blocks
#include matmul_epilogue

struct Tile {
  // Of a and of b, for `element`.
  starts: vec2u,
  result_start: u32,
  // Along m and n: where the tile begins, and where the result ends.
  corner: vec2u,
  ends: vec2u,
  k_first: u32,
  k_end: u32,
}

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

// Four elements of a stored row, and zeros from `end` on. Both are (row, column).
fn fetch_quad(in_b: bool, starts: vec2u, first: vec2u, end: vec2u) -> vec4<Stored> {
  let start = select(starts.x, starts.y, in_b);
  var quad = vec4<Stored>();
#if VECTORIZED
  if all(first < end) {
    quad = element(in_b, start, first.x, first.y);
  }
#else
#for lane 4
  if all(first + vec2u(0u, {lane}u) < end) {
    quad[{lane}] = element(in_b, start, first.x, first.y + {lane}u);
  }
#end
#end
  return quad;
}

// A block stays as it was stored until it is staged: to convert it here would be to wait for it.
fn fetch(block: u32, tile: Tile, k: u32) -> mat4x4<Stored> {
  let place = place_of(block);
  let across = vec2u(select(tile.corner.x, tile.corner.y, place.in_b) + 4u * place.quad, k + 4u * place.k_block);
  let limits = vec2u(select(tile.ends.x, tile.ends.y, place.in_b), select(0u, tile.k_end, block < TILE_M + TILE_N));
  let first = select(across.yx, across, place.runs_along_k);
  let end = select(limits.yx, limits, place.runs_along_k);
  return mat4x4<Stored>(
#for row 4
    fetch_quad(place.in_b, tile.starts, first + vec2u({row}u, 0u), end),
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

fn finish_block(tile: Tile, first: vec2u, sums: mat4x4f) {
#for row 4
  if first.x + {row}u < tile.ends.x {
#if VECTORIZED
    if first.y < tile.ends.y {
      finish(tile.result_start + (first.x + {row}u) * p.result_stride, first.y, sums[{row}]);
    }
#else
    for (var lane = 0u; lane < 4u && first.y + lane < tile.ends.y; lane++) {
      finish(tile.result_start + (first.x + {row}u) * p.result_stride, first.y + lane, sums[{row}][lane]);
    }
#end
  }
#end
}

fn multiply_tile(tile: Tile, thread: u32) {
  let own = vec2u(thread / THREADS_N, thread % THREADS_N);

#for i BLOCKS_M
#for j BLOCKS_N
  var sums_{i}_{j} = mat4x4f();
#end
#end
#for f FETCHES
  var next_{f} = fetch(thread + {f}u * THREADS, tile, tile.k_first);
#end

  for (var k = tile.k_first; k < tile.k_end; k += DEPTH) {
    workgroupBarrier();
#for f FETCHES
    stage(thread + {f}u * THREADS, mat4x4f(next_{f}));
#end
    workgroupBarrier();
#for f FETCHES
    next_{f} = fetch(thread + {f}u * THREADS, tile, k + DEPTH);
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
  finish_block(tile, tile.corner + 4u * (own + vec2u({i}u * THREADS_M, {j}u * THREADS_N)), sums_{i}_{j});
#end
#end
}
