#read found_inf: f32
#write scale: f32
#write tracker: i32
#parameter growth_interval: u32
#parameter backoff: f32
#parameter lowest: f32
#parameter highest: f32

const THREADS = 1u;

fn run(group: u32, thread: u32) {
  let overflowed = found_inf[0] != 0.0;
  let grows = tracker[0] >= i32(p.growth_interval) - 1;
  scale[0] = clamp(scale[0] * select(select(1.0, 2.0, grows), p.backoff, overflowed), p.lowest, p.highest);
  tracker[0] = select(tracker[0] + 1, 0, overflowed || grows);
}
