// A thread for each Vector. Bound by memory.

#include vector
#include gelu
#include dropout
#read a: Vector
#read b: Vector
#write result: Vector
#parameter count: u32
#parameter vectors: u32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  if at >= p.count {
    return;
  }
#if ZEROS
  store_result(at, Vector());
#end
#if ADD
  store_result(at, load_a(at) + load_b(at));
#end
#if CAST
  store_result(at, load_a(at));
#end
#if GELU
  store_result(at, gelu(load_a(at)));
#end
#if GELU_GRAD
  store_result(at, load_a(at) * gelu_slope(load_b(at)));
#end
#if DROPOUT
  store_result(at, load_a(at) * narrow(dropout_factors(dropout_rows(vec4u(at / p.vectors), 0u), columns_of(at % p.vectors))));
#end
}
