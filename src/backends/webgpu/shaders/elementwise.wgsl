// A thread for each Vector. Bound by memory.

#include vector
#include gelu
#include sigmoid
#include dropout
#read a: Vector
#read b: Vector
#read dy: Vector
#write result: Vector
#write db: Vector
#parameter count: u32
#parameter vectors: u32
#if SCALE
#parameter factor: f32
#end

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
#if MULTIPLY
  store_result(at, load_a(at) * load_b(at));
#end
#if CAST
  store_result(at, load_a(at));
#end
#if SCALE
  store_result(at, load_a(at) * p.factor);
#end
#if SILU_GATE
  store_result(at, load_a(at) * sigmoid(load_a(at)) * load_b(at));
#end
#if SILU_GATE_GRAD
  let gradient = load_dy(at);
  let gate = load_a(at);
  let open = sigmoid(gate);
  store_result(at, gradient * load_b(at) * open * (1.0 + gate * (1.0 - open)));
  store_db(at, gradient * gate * open);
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
