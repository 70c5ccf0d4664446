// A workgroup for each row. Bound by memory.

#include vector
#include reduce
#read x: Vector
#write results: f32
#parameter vectors: u32

fn run(row: u32, thread: u32) {
  let start = row * p.vectors;
  var sum = 0.0;
  var top = largest(load_x(start));
  for (var n = thread; n < p.vectors; n += THREADS) {
    let values = load_x(start + n);
    sum += total(values);
    top = max(top, largest(values));
  }
  let result = reduce(vec2f(select(sum, top, IS_MAX != 0u)), thread, IS_MAX != 0u).x;
  if thread == 0u {
    results[row] = result;
  }
}
