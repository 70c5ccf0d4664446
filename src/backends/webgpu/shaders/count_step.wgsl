// Counts a step, unless the verdict skips it.

#read factor: f32
#read found_inf: f32
#write verdict: f32
#write count: u32

const THREADS = 1u;

fn run(group: u32, thread: u32) {
  verdict[0] = factor[0];
  verdict[1] = found_inf[0];
  count[0] += u32(found_inf[0] == 0.0);
}
