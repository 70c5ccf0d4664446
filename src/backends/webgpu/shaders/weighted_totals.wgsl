// Adds up the parts of weighted_rows.cpp, with a thread for each sum. Integers stay so for as long as they cannot
// overflow.

#include vector
#read parts: Sum
#write result: Vector
#parameter count: u32
#parameter part_count: u32
#parameter exact_parts: u32
#parameter width: u32
#if scales
#read scales: f32
#read matrix_scale: f32
#parameter rows_per_scale: u32
alias Sum = i32;
#else
alias Sum = f32;
#end

const THREADS = 64u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  if at >= p.count {
    return;
  }
  let row = at / p.width;
  var value = 0.0;
  for (var first = 0u; first < p.part_count; first += p.exact_parts) {
    var sum = Sum();
    for (var part = first; part < min(first + p.exact_parts, p.part_count); part++) {
      sum += parts[(row * p.part_count + part) * p.width + at % p.width];
    }
    value += f32(sum);
  }
#if scales
  value *= scales[row / p.rows_per_scale] * matrix_scale[0];
#end
  store_result(at, value);
}
