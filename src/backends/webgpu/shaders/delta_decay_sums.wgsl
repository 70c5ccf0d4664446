// Adds to each token's term of dlog_decay those of the later tokens in its document. A thread for each head.

#include delta_records
#read records: f32
#write dlog_decay: f32

fn run(group: u32, thread: u32) {
  let head = group * THREADS + thread;
  if head >= p.heads {
    return;
  }
  var sum = 0.0;
  for (var t = p.length; t > 0u; t--) {
    let record = head * p.length + t - 1u;
    sum = select(sum + dlog_decay[gate_index(record)], 0.0, records[4u * record + STARTS] != 0.0);
    dlog_decay[gate_index(record)] = sum;
  }
}
