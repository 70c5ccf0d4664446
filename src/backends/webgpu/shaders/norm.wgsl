// LayerNorm, after sum = residual + dropout(x) if there is a residual. A workgroup for each row. Bound by memory: the
// later passes find the row in a cache.

#include vector
#include reduce
#include dropout
#read x: Vector
#read residual: Vector
#read weight: Vector
#read bias: Vector
#write sum: Vector
#write y: Vector
#write statistics: vec2f
#parameter vectors: u32
#parameter epsilon: f32
#parameter centered: u32

fn input(at: u32) -> Vector {
#if residual
  return load_sum(at);
#else
  return load_x(at);
#end
}

fn run(row: u32, thread: u32) {
  let start = row * p.vectors;
  let width = f32(p.vectors * LANES);
  let mask = dropout_rows(vec4u(row), 0u);
  var own = Vector();
  for (var n = thread; n < p.vectors; n += THREADS) {
#if residual
    store_sum(start + n, load_residual(start + n) + load_x(start + n) * narrow(dropout_factors(mask, columns_of(n))));
#end
    own += input(start + n);
  }
  let mean = select(0.0, workgroup_sum(total(own), thread) / width, p.centered != 0u);

  own = Vector();
  for (var n = thread; n < p.vectors; n += THREADS) {
    let centred = input(start + n) - mean;
    own += centred * centred;
  }
  let scale = inverseSqrt(workgroup_sum(total(own), thread) / width + p.epsilon);

  for (var n = thread; n < p.vectors; n += THREADS) {
    var value = (input(start + n) - mean) * scale;
#if weight
    value *= weight[n];
#end
#if bias
    value += bias[n];
#end
    store_y(start + n, value);
  }
  if thread == 0u {
    statistics[row] = vec2f(mean, scale);
  }
}
