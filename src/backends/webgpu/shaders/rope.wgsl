// RoPE: rotating pairs by angles that grow with the position.

// The low and the high half of each entry of core/rotation.h.
#read table: vec2u

const RADIANS_PER_STEP = 6.283185307179586 / 4294967296.0;

// The top 32 bits of a · b, or up to 2 less.
fn high_product(a: u32, b: u32) -> u32 {
  return (a >> 16u) * (b >> 16u) + (((a >> 16u) * (b & 0xffffu)) >> 16u) + (((a & 0xffffu) * (b >> 16u)) >> 16u);
}

// For an angle in 2^-32 of a turn. WGSL's own need only be good to 2^-11, so these are series, from the nearest quarter.
fn cosine_and_sine(angle: u32) -> vec2f {
  let quarters = (angle + (1u << 29u)) >> 30u;
  let x = f32(bitcast<i32>(angle - (quarters << 30u))) * RADIANS_PER_STEP;
  var series = vec2f(1.0);
#for i 5
  series = 1.0 - series * (x * x) * (1.0 / (vec2f(9 - 2 * {i}, 11 - 2 * {i}) * (10 - 2 * {i})));
#end
  let near = series * vec2f(1.0, x);
  let rotated = select(near, vec2f(-near.y, near.x), (quarters & 1u) != 0u);
  return select(rotated, -rotated, quarters >= 2u);
}

fn rotate(pair: vec2f, by: vec2f) -> vec2f { return pair * by.x + vec2f(-pair.y, pair.x) * by.y; }

fn cos_sin_at(pair: u32, position: u32) -> vec2f {
  let frequency = table[pair];
  return cosine_and_sine(frequency.y * position + high_product(frequency.x, position));
}
