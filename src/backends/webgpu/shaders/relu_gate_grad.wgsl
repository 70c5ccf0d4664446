// A thread for each Vector. Bound by memory.

#include vector
#read dy: Vector
#read u: Vector
#read y: Vector
#write du: Vector
#write dv: Vector
#parameter count: u32
#parameter dropout_scale: f32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  if at < p.count {
    let slope = load_dy(at);
    let excitation = load_u(at);
    let gated = load_y(at);
    let is_open = gated > Vector();
    store_du(at, select(Vector(), slope * (gated / excitation), is_open));
    store_dv(at, select(Vector(), slope * excitation * p.dropout_scale, is_open));
  }
}
