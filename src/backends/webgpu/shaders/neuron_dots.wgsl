// SHARES threads take turns along each neuron's row, of floats or of packed codes. Bound by reading the matrix.

#include dots
#write result: Vector
#if gate
#read gate: Vector
#parameter gate_start: u32
#end

#if x_scales
#include packed_matrix
#read x: u32
alias Sum = i32;
const STEP = 4u;
fn term(vector: u32, row: u32, n: u32) -> Sum { return dot4I8Packed(x[vector / 4u + n], four_codes(row, n)); }
#else
#read matrix: Vector
#read x: Vector
alias Sum = f32;
const STEP = 1u;
fn term(vector: u32, row: u32, n: u32) -> Sum { return load_x(vector + n) * load_matrix(row + n); }
#end

const SHARES = 8u;
const NEURONS = 32u;
const THREADS = NEURONS * SHARES;

var<workgroup> shares: array<Sum, THREADS>;

fn run(group: u32, thread: u32) {
  let tiles = ceil_div(p.n, NEURONS);
  let neuron = group % tiles * NEURONS + thread / SHARES;
  let token = group / tiles % p.m;
  let head = group / tiles / p.m;
  let at = result_row(head, token) + neuron;
#if gate
  let is_wanted = neuron < p.n && load_gate(p.gate_start + at) > 0.0;
#else
  let is_wanted = neuron < p.n;
#end
  var sum = Sum();
  for (var n = thread % SHARES; is_wanted && n < p.k / STEP; n += SHARES) {
    sum += term(x_row(head, token), matrix_row(head, neuron), n);
  }
  shares[thread] = sum;
  workgroupBarrier();
  if thread % SHARES > 0u || neuron >= p.n {
    return;
  }
  for (var other = 1u; other < SHARES; other++) {
    sum += shares[thread + other];
  }
#if x_scales
  store_result(p.result_start + at, select(0.0, f32(sum) * scale_of(head, token), is_wanted));
#else
  store_result(p.result_start + at, sum);
#end
}
