// A product of one row, as in decoding. Bound by reading b, so neighbouring threads read neighbouring floats whichever
// way it is stored. SIDE threads share each of a workgroup's SIDE sums.

#include matmul_epilogue

const SIDE = 16u;
const THREADS = SIDE * SIDE;

var<workgroup> shares: array<array<f32, SIDE + 1u>, SIDE>;

fn run(group: u32, thread: u32) {
#if FLIP_B
  let own = thread / SIDE;
  let share = thread % SIDE;
  let steps = vec2u(p.b_stride, 1u);
#else
  let own = thread % SIDE;
  let share = thread / SIDE;
  let steps = vec2u(1u, p.b_stride);
#end
  let column = group * SIDE + own;
  var sum = 0.0;
  for (var k = share; k < p.k && column < p.n; k += SIDE) {
    sum = fma(load_a(p.a_start + k), load_b(p.b_start + column * steps.x + k * steps.y), sum);
  }
  shares[own][share] = sum;
  workgroupBarrier();
  if share == 0u && column < p.n {
    for (var other = 1u; other < SIDE; other++) {
      sum += shares[own][other];
    }
    finish(0u, column, sum);
  }
}
