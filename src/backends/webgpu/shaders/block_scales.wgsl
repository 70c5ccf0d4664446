// The scale of each block of a packed state, by a thread for each. Bound by memory.

#include exact
#read values: u32
#write scales: u32
#parameter values_start: u32
#parameter scales_start: u32
#parameter columns: u32
#parameter columns_per_scale: u32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let block = group * THREADS + thread;
  if block >= ceil_div(p.columns, p.columns_per_scale) {
    return;
  }
  var peak = 0u;
  for (var at = block * p.columns_per_scale; at < min((block + 1u) * p.columns_per_scale, p.columns); at++) {
    peak = max(peak, magnitude_bits(values[p.values_start + at]));
  }
  scales[p.scales_start + block] = scale_for(peak, 127u, 1e-8f);
}
