// Sums each of `groups` interleaved groups of rows. A workgroup is SIDE Vectors wide and SIDE rows high. Bound by memory.

#include vector
#read values: Vector
#read x: Vector
#read statistics: vec2f
#write sums: Vector
#parameter rows: u32
#parameter vectors: u32
#parameter groups: u32

const SIDE = 16u;
const THREADS = SIDE * SIDE;

var<workgroup> of_threads: array<Vector, THREADS>;

fn run(group: u32, thread: u32) {
  let tiles = ceil_div(p.vectors, SIDE);
  let column = group % tiles * SIDE + thread % SIDE;
  let row_group = group / tiles;
  var sum = Vector();
  for (var row = row_group * SIDE + thread / SIDE; row < p.rows && column < p.vectors; row += p.groups * SIDE) {
    let at = row * p.vectors + column;
#if x
    sum += load_values(at) * (load_x(at) - statistics[row].x) * statistics[row].y;
#else
    sum += load_values(at);
#end
  }
  of_threads[thread] = sum;
  workgroupBarrier();
  if thread >= SIDE || column >= p.vectors {
    return;
  }
  for (var other = thread + SIDE; other < THREADS; other += SIDE) {
    sum += of_threads[other];
  }
#if ACCUMULATE
  sum += load_sums(row_group * p.vectors + column);
#end
  store_sums(row_group * p.vectors + column, sum);
}
