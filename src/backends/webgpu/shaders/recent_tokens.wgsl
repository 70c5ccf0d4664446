// The tokens that a packed state has not taken in yet. A workgroup for each head and recent row gives one of the last
// `window` parts, and that of the first free row stores the new token there. Bound by reading the recent keys.

#include reduce
#include parts
#read keys: f32
#read values: f32
#read recent_count: i32
#write recent_keys: f32
#write recent_values: f32
#parameter neurons: u32
#parameter window: u32
#parameter first_row: u32
#parameter rows: u32
#parameter keys_start: u32
#parameter keys_sequence: u32
#parameter recent_keys_start: u32
#parameter recent_keys_sequence: u32
#parameter recent_keys_m: u32

alias Sum = f32;
const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let head = group / p.rows % p.heads;
  let sequence = group / p.rows / p.heads;
  let token = p.first_sequence + sequence;
  let row = p.first_row + group % p.rows;
  let next = u32(clamp(recent_count[token], 0, i32(p.window) - 1));
  let key = p.keys_start + sequence * p.keys_sequence + head * p.neurons;
  let recent_key =
    p.recent_keys_start + sequence * p.recent_keys_sequence + head * p.neurons + group % p.rows * p.recent_keys_m;

  var own = 0.0;
  for (var neuron = thread; neuron < p.neurons && row <= next; neuron += THREADS) {
    if row == next {
      recent_keys[recent_key + neuron] = keys[key + neuron];
    } else {
      own += keys[key + neuron] * recent_keys[recent_key + neuron];
    }
  }
  let score = workgroup_sum(own, thread);

  let part = part_row(sequence, head, p.part_count - p.window + row);
  for (var column = thread; column < p.width; column += THREADS) {
    let at = (token * p.window + row) * p.width + column;
    var recalled = 0.0;
    if row < next {
      recalled = score * recent_values[at];
    } else if row == next && p.first_head + head == 0u {
      recent_values[at] = values[token * p.width + column];
    }
    parts[part + column] = recalled;
  }
}
