// A workgroup computes TILE × TILE sums of one head, and each thread 8 × 4 of them. DEPTH words of both operands at a
// time wait in workgroup memory, as quads of every sixteenth row, so that neighbouring threads store neighbouring
// sums. Bound by dot4I8Packed.

#include dots
#read x: u32
#read matrix: u32
#if x_scales
#write result: Vector
#else
#write result: i32
#end
#parameter first_term: u32
#parameter offset: i32

const THREADS = 128u;
const TILE = 64u;
const DEPTH = 16u;
const QUADS = TILE / 4u;
// The quads of x, those of the matrix, and one more so that the words of a row lie in different banks.
const PITCH = 2u * QUADS + 1u;

var<workgroup> staged: array<vec4u, DEPTH * PITCH>;

// Rows past the end borrow the last one's place.
fn stage(head: u32, corner: vec2u, quad: u32, word: u32) {
  var left = vec4u();
  var right = vec4u();
  if 4u * word < p.k {
#for i 4
    left[{i}] = x[(x_row(head, min(corner.x + quad + {i}u * QUADS, p.m - 1u)) + p.first_term) / 4u + word];
    right[{i}] = matrix[(matrix_row(head, min(corner.y + quad + {i}u * QUADS, p.n - 1u)) + p.first_term) / 4u + word];
#end
  }
  staged[word % DEPTH * PITCH + quad] = left;
  staged[word % DEPTH * PITCH + QUADS + quad] = right;
}

fn dots(left: u32, right: vec4u) -> vec4i {
  return vec4i(
    dot4I8Packed(left, right.x), dot4I8Packed(left, right.y), dot4I8Packed(left, right.z), dot4I8Packed(left, right.w));
}

fn finish(head: u32, token: u32, first_neuron: u32, sums: vec4i) {
  for (var lane = 0u; lane < 4u && token < p.m && first_neuron + lane * QUADS < p.n; lane++) {
    let at = p.result_start + result_row(head, token) + first_neuron + lane * QUADS;
#if x_scales
    var value = f32(sums[lane]) * scale_of(head, token);
    if p.first_term > 0u {
      value += load_result(at);
    }
    store_result(at, value);
#else
    result[at] = sums[lane];
#end
  }
}

fn run(group: u32, thread: u32) {
  let tiles = vec2u(ceil_div(p.m, TILE), ceil_div(p.n, TILE));
  let corner = vec2u(group / tiles.y % tiles.x, group % tiles.y) * TILE;
  let head = group / (tiles.x * tiles.y);
  let own = vec2u(thread / QUADS, thread % QUADS);

  var matrix_sums = vec4i();
#for half 2
#for i 4
  var sums_{half}_{i} = vec4i();
#end
#end
  for (var first = 0u; 4u * first < p.k; first += DEPTH) {
    workgroupBarrier();
    for (var quad = thread / DEPTH; quad < QUADS; quad += THREADS / DEPTH) {
      stage(head, corner, quad, first + thread % DEPTH);
    }
    workgroupBarrier();
    let words = min(p.k / 4u - first, DEPTH);
    for (var word = 0u; word < words; word++) {
      let right = staged[word * PITCH + QUADS + own.y];
      matrix_sums += dots(0x01010101u, right);
#for half 2
      let left_{half} = staged[word * PITCH + own.x + {half}u * QUADS / 2u];
#for i 4
      sums_{half}_{i} += dots(left_{half}[{i}], right);
#end
#end
    }
  }

  // The codes of x are stored less `offset`.
#for half 2
#for i 4
  finish(head, corner.x + own.x + {half}u * QUADS / 2u + {i}u * QUADS, corner.y + own.y,
    sums_{half}_{i} + p.offset * matrix_sums);
#end
#end
}
