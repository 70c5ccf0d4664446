// A workgroup sums COLUMNS columns over one part's neurons, and reads no row whose weight is 0. A shader defines
// `weight_at(at)`, and `term(sequence, row, column, weight)` for the row that starts at `row`. Bound by reading the rows.

#include vector
#include parts
#parameter first_neuron: u32
#parameter neurons: u32
#parameter own_parts: u32
#parameter weights_start: u32
#parameter weights_sequence: u32
#parameter weights_head: u32
#parameter matrix_start: u32
#parameter matrix_sequence: u32
#parameter matrix_head: u32
#parameter matrix_k: u32

const PART = 256u;
const COLUMNS = 32u;
const SHARES = 8u;
const THREADS = COLUMNS * SHARES;

var<workgroup> shares: array<Sum, THREADS>;

fn run(group: u32, thread: u32) {
  let tiles = ceil_div(p.width, COLUMNS);
  let column = group % tiles * COLUMNS + thread % COLUMNS;
  let part = p.first_neuron / PART + group / tiles % p.own_parts;
  let head = group / tiles / p.own_parts % p.heads;
  let sequence = group / tiles / p.own_parts / p.heads;
  let first_weight = p.weights_start + sequence * p.weights_sequence + head * p.weights_head;
  let first_row = p.matrix_start + sequence * p.matrix_sequence + head * p.matrix_head;

  let first = max(part * PART, p.first_neuron) - p.first_neuron;
  let end = min((part + 1u) * PART - p.first_neuron, p.neurons);
  var sum = Sum();
  for (var neuron = first + thread / COLUMNS; neuron < end && column < p.width; neuron += SHARES) {
    let weight = weight_at(first_weight + neuron);
    if weight != Sum() {
      sum += term(sequence, first_row + neuron * p.matrix_k, column, weight);
    }
  }
  shares[thread] = sum;
  workgroupBarrier();
  if thread >= COLUMNS || column >= p.width {
    return;
  }
  for (var other = 1u; other < SHARES; other++) {
    sum += shares[thread + other * COLUMNS];
  }
  // The kernel for the piece before has begun this part.
  let at = part_row(sequence, head, part) + column;
  parts[at] = sum + select(Sum(), parts[at], part * PART < p.first_neuron);
}
