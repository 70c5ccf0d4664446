#include vector
#include windows
#read factor: f32
#write values: Vector

fn run(group: u32, thread: u32) {
  let share = table[group];
  let gain = factor[0];
  for (var at = share.starts[0] + thread; at < share.starts[0] + share.count; at += THREADS) {
    store_values(at, gain * load_values(at));
  }
}
