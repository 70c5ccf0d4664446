// Blocks to floats, a Vector for each thread. Bound by memory. Starts count elements.

#include vector
#read matrix: Vector
#write result: Vector
#parameter matrix_start: u32
#parameter result_start: u32
#parameter vectors: u32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  if at < p.vectors {
    store_result(p.result_start / LANES + at, load_matrix(p.matrix_start / LANES + at));
  }
}
