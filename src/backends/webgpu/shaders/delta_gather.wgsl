// Turns the records into the delta rule's gradients. A workgroup for each token and head of keys; bound by memory. What
// it leaves in dlog_decay is each token's own term, for delta_decay_sums.

#include delta_norms
#read records: f32
#write dqkv: Vector
#write dlog_decay: f32
#write dbeta: f32

fn field_of(field: u32, record: u32, i: u32) -> f32 { return records[start_of(field, record) + i]; }

fn run(group: u32, thread: u32) {
  let first = group / p.length * p.group * p.length + group % p.length;
  // Of the normalized q and k, for the thread's columns.
  var gradients: array<vec2f, (SIZE + THREADS - 1u) / THREADS>;
  for (var member = 0u; member < p.group; member++) {
    let record = first + member * p.length;
    let beta = records[4u * record + BETA];
    var with_error = vec2f();
    for (var j = thread; j < p.value_size; j += THREADS) {
      let dchange = field_of(DCHANGE, record, j);
      with_error += field_of(ERROR, record, j) * vec2f(field_of(DY, record, j), dchange);
      store_dqkv(qkv_starts(record).z + j, beta * dchange);
    }
    with_error = workgroup_sums(with_error, thread);

    var term = 0.0;
    for (var i = thread; i < p.key_size; i += THREADS) {
      let unit = vec2f(field_of(Q, record, i), field_of(K, record, i));
      let a = field_of(A, record, i);
      let b = field_of(B, record, i);
      let c = field_of(C, record, i);
      gradients[i / THREADS] += vec2f(a, beta * (c - b)) + beta * with_error.x * unit.yx;
      term += unit.x * a - beta * unit.y * (b + c);
    }
    term = workgroup_sum(term, thread);
    if thread == 0u {
      dlog_decay[gate_index(record)] = term;
      dbeta[gate_index(record)] = with_error.y;
    }
  }

  let starts = qkv_starts(first);
  let scales = inverse_lengths(starts, thread);
  var along = vec2f();
  for (var i = thread; i < p.key_size; i += THREADS) {
    along += gradients[i / THREADS] * raw_pair(starts, i) * scales;
  }
  along = workgroup_sums(along, thread);
  for (var i = thread; i < p.key_size; i += THREADS) {
    let gradient = (gradients[i / THREADS] - along * raw_pair(starts, i) * scales) * scales * final_lengths();
    store_dqkv(starts.x + i, gradient.x);
    store_dqkv(starts.y + i, gradient.y);
  }
}
