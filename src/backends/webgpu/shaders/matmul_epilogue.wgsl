// A matmul's operands, and what happens to a sum on its way to memory. Starts and strides count elements.

#include vector
#include gelu
#read a: Vector
#read b: Vector
#read bias: Vector
#write result: Vector
#parameter m: u32
#parameter n: u32
#parameter k: u32
#parameter a_start: u32
#parameter a_stride: u32
#parameter b_start: u32
#parameter b_stride: u32
#parameter bias_start: u32
#parameter result_start: u32
#parameter result_stride: u32
#parameter factor: f32
#parameter accumulate: u32
#if addend
#read addend: Vector
#parameter addend_start: u32
#parameter addend_factor: f32
#end
#if gelu_input
#parameter gelu_input_start: u32
#if GELU
#write gelu_input: Vector
#else
#read gelu_input: Vector
#end
#end

// `row` is where the sum's row begins, from result_start on.
fn finish(row: u32, column: u32, sum: Vector) {
  let offset = row + column;
  let at = (p.result_start + offset) / LANES;
  var value = sum * p.factor;
#if addend
  value += p.addend_factor * load_addend((p.addend_start + offset) / LANES);
#end
  if p.accumulate != 0u {
    value += load_result(at);
  }
#if bias
  value += load_bias((p.bias_start + column) / LANES);
#end
#if GELU
#if gelu_input
  store_gelu_input((p.gelu_input_start + offset) / LANES, value);
#end
  value = gelu(value);
#end
#if GELU_GRAD
  value *= gelu_slope(load_gelu_input((p.gelu_input_start + offset) / LANES));
#end
  store_result(at, value);
}
