// A workgroup has a tile of one expert's gradient, and sums it over that expert's slots: a is dy, and b is x.

#include matmul_tile
#include routes
#parameter rows_each: u32
#parameter a_has_tokens: u32
#parameter b_has_tokens: u32

fn element(in_b: bool, start: u32, slot: u32, column: u32) -> StoredVector {
  let row = row_of(slot, select(p.a_has_tokens, p.b_has_tokens, in_b) != 0u);
  let at = (start + row * select(p.a_stride, p.b_stride, in_b) + column) / LANES;
  if in_b {
    return stored_b(at);
  }
  return stored_a(at);
}

fn run(group: u32, thread: u32) {
  let tiles = vec2u(ceil_div(p.m, TILE_M), ceil_div(p.n, TILE_N));
  let corner = vec2u(group / tiles.y % tiles.x * TILE_M, group % tiles.y * TILE_N);
  let expert = group / (tiles.x * tiles.y);
  if thread == 0u {
    let slots = slots_of(expert);
    own_group = Group(expert, slots.x, slots.y);
  }
  let own = workgroupUniformLoad(&own_group);
  if own.first == own.end && p.accumulate != 0u {
    return;
  }
  let result_start = expert * p.rows_each * p.result_stride;
  multiply_tile(Tile(vec2u(p.a_start, p.b_start), result_start, corner, vec2u(p.m, p.n), own.first, own.end), thread);
}
