// A thread for each Vector. Bound by memory.

#include vector
#read state: Vector
#read positions: i32
#write result: Vector
#parameter count: u32
#parameter vectors: u32
#parameter first_row: u32
#parameter sequence_rows: u32
#parameter length: u32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  if at < p.count {
    let sequence = (p.first_row + at / p.vectors) / p.sequence_rows;
    store_result(at, select(load_state(at), Vector(), positions[sequence * p.length] == 0));
  }
}
