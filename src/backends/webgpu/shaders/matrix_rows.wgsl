// A matrix whose rows are `vectors` long: floats, or int8 codes if the kernel has scales.

#include vector
#if scales
#read matrix: u32
#else
#read matrix: Vector
#end
#parameter vectors: u32

// The nth Vector of a row of the matrix.
fn weights_at(row: u32, n: u32) -> Vector {
#if scales
  let word = matrix[row * ceil_div(p.vectors * LANES, 4u) + n * LANES / 4u];
  return narrow(vec4f(bitcast<vec4i>(vec4u(word) << (24u - columns_of(n) % 4u * 8u)) >> vec4u(24u)));
#else
  return load_matrix(row * p.vectors + n);
#end
}
