// Counts a step, unless the verdict skips it.

#read verdict: f32
#write count: u32

const THREADS = 1u;

fn run(group: u32, thread: u32) {
  count[0] += u32(verdict[2] == 0.0);
}
