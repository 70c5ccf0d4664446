// For a few tokens: a workgroup has one slot, and some rows of its expert's matrix. Bound by reading those.

#include gemv_teams
#include matmul_epilogue
#include routes
#read scales: Vector
// As in expert_matmul.
#parameter first_row: u32
#parameter rows_each: u32
#parameter first_scale: u32
#parameter a_has_tokens: u32

fn run(group: u32, thread: u32) {
  let columns = p.n / LANES;
  let across = ceil_div(columns * p.team, THREADS);
  let own = find_band(group / across, 1u, thread);
  if own.first >= own.end {
    return;
  }
  let member = thread % p.team;
  let column = (group % across * THREADS + thread) / p.team;
  let rows = (p.first_row + own.expert * p.rows_each) / LANES + min(column, columns - 1u);
  let start = (p.a_start + row_of(own.first, p.a_has_tokens != 0u) * p.a_stride) / LANES;

  var sums = vec4f();
  for (var n = member; n < p.vectors; n += p.team) {
    let weights = weights_for(rows, n);
    let input = load_a(start + n);
#for c COLUMNS
    sums[{c}] += total(input * weights[{c}]);
#end
  }
  var value = narrow(team_sum(sums, thread, p.team));
#if scales
  value *= load_scales(p.first_scale / LANES + rows);
#end
  if member == 0u && column < columns {
    finish(own.first * p.result_stride, column * LANES, value);
  }
}
