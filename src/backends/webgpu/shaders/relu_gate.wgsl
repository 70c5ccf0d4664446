// A thread for each Vector. Bound by memory.

#include vector
#include dropout
#read v: Vector
#read u: Vector
#write y: Vector
#parameter count: u32
#parameter vectors: u32

const THREADS = 256u;

// Unlike max, it keeps a NaN.
fn relu(x: Vector) -> Vector { return select(x, Vector(), x < Vector()); }

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  if at < p.count {
    let kept = paired_factors(dropout_rows(vec4u(at / p.vectors), 0u), columns_of(at % p.vectors));
    store_y(at, relu(load_u(at)) * relu(load_v(at)) * narrow(kept));
  }
}
