// Fills in the scalars, Q, K and DY. A workgroup for each record; bound by memory.

#include delta_norms
#read log_decay: f32
#read beta: f32
#read positions: i32
#read dy: Vector
#write records: f32
#parameter is_cached: u32

fn run(record: u32, thread: u32) {
  let starts = qkv_starts(record);
  let scales = inverse_lengths(starts, thread) * final_lengths();
  for (var i = thread; i < SIZE; i += THREADS) {
    let pair = select(vec2f(), raw_pair(starts, min(i, p.key_size - 1u)) * scales, i < p.key_size);
    records[start_of(Q, record) + i] = pair.x;
    records[start_of(K, record) + i] = pair.y;
#if dy
    let gradient = load_dy(gate_index(record) * p.value_size + min(i, p.value_size - 1u));
    records[start_of(DY, record) + i] = select(0.0, gradient, i < p.value_size);
#end
  }
  if thread > 0u {
    return;
  }
  let t = record % p.length;
#if positions
  let position = positions[token_of(record)];
#else
  let position = i32(t);
#end
  records[4u * record + DECAY] = exp(max(log_decay[gate_index(record)], -100.0));
  records[4u * record + BETA] = beta[gate_index(record)];
  records[4u * record + STARTS] = f32(position <= 0 || (t == 0u && p.is_cached == 0u));
  records[4u * record + IS_PADDING] = f32(position < 0);
}
