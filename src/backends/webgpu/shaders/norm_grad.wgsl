// The gradient of LayerNorm's input. A workgroup for each row; bound by memory.

#include vector
#include reduce
#read dy: Vector
#read x: Vector
#read weight: Vector
#read statistics: vec2f
#write dx: Vector
#parameter vectors: u32
#parameter centered: u32

fn dnormal(start: u32, n: u32) -> Vector {
#if weight
  return load_dy(start + n) * weight[n];
#else
  return load_dy(start + n);
#end
}

fn run(row: u32, thread: u32) {
  let start = row * p.vectors;
  let mean = statistics[row].x;
  let scale = statistics[row].y;
  var own = vec2f();
  for (var n = thread; n < p.vectors; n += THREADS) {
    let gradient = dnormal(start, n);
    own += vec2f(total(gradient), total(gradient * (load_x(start + n) - mean) * scale));
  }
  // Of dnormal, on the ones and on the normalised row.
  let projections = workgroup_sums(own, thread) / f32(p.vectors * LANES);
  let along_ones = select(0.0, projections.x, p.centered != 0u);

  for (var n = thread; n < p.vectors; n += THREADS) {
    var value = scale * (dnormal(start, n) - along_ones - (load_x(start + n) - mean) * scale * projections.y);
#if ACCUMULATE
    value += load_dx(start + n);
#end
    store_dx(start + n, value);
  }
}
