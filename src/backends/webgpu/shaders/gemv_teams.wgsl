// In a GEMV, a team of threads shares the sums for one Vector of the result's columns.

#include matrix_rows
// A power of 4.
#parameter team: u32

const THREADS = 256u;

var<workgroup> shares: array<vec4f, THREADS>;

// Over each `team` neighbouring threads, all of which get it.
fn team_sum(own: vec4f, thread: u32, team: u32) -> vec4f {
  let member = thread & (team - 1u);
  workgroupBarrier();
  shares[thread] = own;
  for (var step = team / 4u; step > 0u; step /= 4u) {
    workgroupBarrier();
    if member < step {
      shares[thread] += shares[thread + step] + (shares[thread + 2u * step] + shares[thread + 3u * step]);
    }
  }
  workgroupBarrier();
  return shares[thread - member];
}

// The nth Vector of each row that a Vector of the result's columns needs.
fn weights_for(column: u32, n: u32) -> array<Vector, LANES> {
  return array<Vector, LANES>(
#for c COLUMNS
    weights_at(column * LANES + {c}u, min(n, p.vectors - 1u)),
#end
  );
}
