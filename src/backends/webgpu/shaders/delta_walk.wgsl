// The delta rule, token by token. A thread keeps one column of a state, or of its transpose, in its registers, so it
// waits for no other. With y this is the forward pass. Without, half the workgroups walk forward and half walk back:
// for ERROR and DCHANGE, or if TRANSPOSED for A, B and C. Bound by the latency of each token's arithmetic.

#include delta_records
#include slots
#read qkv: Vector
// The records up to the first field that this dispatch writes, and the fields from there on.
#read known: vec4f
#write found: f32
#write y: Vector

#for i QUADS
var<private> state{i}: vec4f;
#end
var<private> column: u32;

fn recall(field: u32, record: u32) -> f32 {
  let at = start_of(field, record) / 4u;
  var sum = vec4f();
#for i QUADS
  sum += state{i} * known[at + {i}u];
#end
  return (sum.x + sum.y) + (sum.z + sum.w);
}

fn learn(field: u32, record: u32, factor: f32) {
  let at = start_of(field, record) / 4u;
#for i QUADS
  state{i} += factor * known[at + {i}u];
#end
}

// Nothing crosses the start of a document, not even NaN.
fn decay(record: u32) {
  let scalars = known[record];
#for i QUADS
  state{i} = select(state{i} * scalars[DECAY], vec4f(), scalars[STARTS] != 0.0);
#end
}

fn own(field: u32, record: u32) -> f32 { return known[(start_of(field, record) + column) / 4u][column % 4u]; }

#if TRANSPOSED
fn keep(field: u32, record: u32, value: f32) { found[start_of(field, record) - start_of(A, 0u) + column] = value; }

fn step_forward(record: u32) {
  decay(record);
  let a = recall(DY, record);
  let b = recall(DCHANGE, record);
  learn(ERROR, record, known[record][BETA] * own(K, record));
  keep(A, record, a);
  keep(B, record, b);
}

fn step_back(record: u32) {
  let c = recall(ERROR, record);
  learn(DY, record, own(Q, record));
  learn(DCHANGE, record, -known[record][BETA] * own(K, record));
  decay(record);
  keep(C, record, c);
}
#else
// Returns the error.
fn take_token(record: u32) -> f32 {
  decay(record);
  let value = select(0.0, load_qkv(qkv_starts(record).z + min(column, p.value_size - 1u)), column < p.value_size);
  let error = value - recall(K, record);
  learn(K, record, known[record][BETA] * error);
  return error;
}

#if found
fn keep(field: u32, record: u32, value: f32) { found[start_of(field, record) - start_of(ERROR, 0u) + column] = value; }

fn step_forward(record: u32) { keep(ERROR, record, take_token(record)); }

fn step_back(record: u32) {
  learn(Q, record, own(DY, record));
  let dchange = recall(K, record);
  learn(K, record, -known[record][BETA] * dchange);
  decay(record);
  keep(DCHANGE, record, dchange);
}
#end
#end

#if slots
// Copies the column between the registers and a slot. It goes through an array so that the code stays short.
var<private> staged: array<vec4f, QUADS>;

fn in_slot(slot: u32, record: u32, row: u32) -> u32 {
  return ((slot * p.value_heads + head_of(record)) * p.key_size + row) * p.value_size + column;
}

fn read_slot(slot: u32, record: u32) {
  for (var row = 0u; row < p.key_size; row++) {
    staged[row / 4u][row % 4u] = load_pool(in_slot(slot, record, row));
  }
#for i QUADS
  state{i} = staged[{i}];
#end
}

fn write_slot(slot: u32, record: u32) {
#for i QUADS
  staged[{i}] = state{i};
#end
  for (var row = 0u; row < p.key_size; row++) {
    store_pool(in_slot(slot, record, row), staged[row / 4u][row % 4u]);
  }
}
#end

fn run(group: u32, thread: u32) {
  let strips = ceil_div(SIZE, THREADS);
  column = group % strips * THREADS + thread;
  let first = group / strips % p.heads * p.length;
  let end = first + p.length;
#if y
  if column >= p.value_size {
    return;
  }
#if slots
  let sequence = sequence_of(first);
  let counts = has_slots(sequence) && known[first][IS_PADDING] == 0.0;
  if counts {
    read_slot(slots[sequence].x, first);
  }
#end
  for (var record = first; record < end; record++) {
    let at = gate_index(record) * p.value_size + column;
#if slots
    if !counts || known[record][IS_PADDING] != 0.0 {
      store_y(at, 0.0);
      continue;
    }
#end
    take_token(record);
    store_y(at, recall(Q, record));
  }
#if slots
  if counts {
    write_slot(slots[sequence].y, first);
  }
#end
#else
  if column >= SIZE {
    return;
  }
  if group / strips < p.heads {
    for (var record = first; record < end; record++) {
      step_forward(record);
    }
  } else {
    for (var record = end; record > first; record--) {
      step_back(record - 1u);
    }
  }
#end
}
