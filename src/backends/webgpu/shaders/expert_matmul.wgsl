// A tile of one expert's slots for each workgroup. Some find that there is none for them.

#include matmul_tile
#include matrix_rows
#include routes
#read scales: f32
// Among the rows of this piece of the matrices: the first expert's first, and how many each expert has.
#parameter first_row: u32
#parameter rows_each: u32
// Of the piece's first row.
#parameter first_scale: u32
#parameter a_has_tokens: u32

// For b, `start` counts rows.
fn element(in_b: bool, start: u32, row: u32, column: u32) -> StoredVector {
  if in_b {
#if scales
    return StoredVector(weights_at(start + row, column / LANES) * scales[p.first_scale + start + row]);
#else
    return stored_matrix((start + row) * p.vectors + column / LANES);
#end
  }
  return stored_a((start + row_of(row, p.a_has_tokens != 0u) * p.a_stride + column) / LANES);
}

fn run(group: u32, thread: u32) {
  let across = ceil_div(p.n, TILE_N);
  let own = find_band(group / across, TILE_M, thread);
  if own.first >= own.end {
    return;
  }
  let starts = vec2u(p.a_start, p.first_row + own.expert * p.rows_each);
  multiply_tile(Tile(starts, 0u, vec2u(own.first, group % across * TILE_N), vec2u(own.end, p.n), 0u, p.k), thread);
}
