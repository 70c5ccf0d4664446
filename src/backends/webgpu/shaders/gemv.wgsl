// finish(norm(x) · matrixᵀ) for a few rows. Bound by the latency of reading the matrix, so that starts early. A
// team of threads shares the sums for one Vector of the result's columns in up to four rows.

#include gemv_teams
#include gelu
#include sigmoid
#read x: Vector
#read scales: Vector
#read bias: Vector
#read norm_weight: Vector
#read norm_bias: Vector
#read other: Vector
#write result: Vector
#parameter rows: u32
// These three count Vectors of the result's columns, some of which this piece of the matrix gives.
#parameter stride: u32
#parameter first_column: u32
#parameter columns: u32
#parameter normalizes: u32
#parameter centered: u32
#parameter epsilon: f32
#parameter finish: u32

const ROWS = 4u;
// Of op::FusedGemv::Finish.
const FINISH_GELU = 1u;
const FINISH_SILU_GATE = 3u;

// For each row, the mean of x − centre or of its square.
fn row_means(first_row: u32, rows: u32, centres: vec4f, squared: bool, thread: u32) -> vec4f {
  var own = vec4f();
  for (var n = thread; n < p.vectors; n += THREADS) {
#for r 4
    if {r}u < rows {
      let centred = load_x((first_row + {r}u) * p.vectors + n) - centres[{r}];
      own[{r}] += total(select(centred, centred * centred, squared));
    }
#end
  }
  return team_sum(own, thread, THREADS) / f32(p.vectors * LANES);
}

fn run(group: u32, thread: u32) {
  // Workgroups that read the same weights are neighbours, so that most find them in a cache.
  let row_groups = ceil_div(p.rows, ROWS);
  let first_row = group % row_groups * ROWS;
  let rows = min(p.rows - first_row, ROWS);
  let member = thread % p.team;
  let own_column = (group / row_groups * THREADS + thread) / p.team;
  let column = min(own_column, p.columns - 1u);
  var weights = weights_for(column, member);

  var means = vec4f();
  var factors = vec4f(1.0);
  if p.centered != 0u {
    means = row_means(first_row, rows, vec4f(), false, thread);
  }
  if p.normalizes != 0u {
    factors = inverseSqrt(row_means(first_row, rows, means, true, thread) + p.epsilon);
  }

  var sums = mat4x4f();
  for (var n = member; n < p.vectors; n += p.team) {
    let next_weights = weights_for(column, n + p.team);
    var gain = Vector(1.0);
    var shift = Vector();
#if norm_weight
    gain = load_norm_weight(n);
#end
#if norm_bias
    shift = load_norm_bias(n);
#end
#for r 4
    if {r}u < rows {
      let input = (load_x((first_row + {r}u) * p.vectors + n) - means[{r}]) * factors[{r}] * gain + shift;
#for c COLUMNS
      sums[{r}][{c}] += total(input * weights[{c}]);
#end
    }
#end
    weights = next_weights;
  }

  // The first members each finish a row.
  var value = Vector();
  for (var row = 0u; row < rows; row++) {
    value = select(value, narrow(team_sum(sums[0], thread, p.team)), member == row);
    sums = mat4x4f(sums[1], sums[2], sums[3], vec4f());
  }
  if member >= rows || own_column >= p.columns {
    return;
  }
  let at = (first_row + member) * p.stride + p.first_column + column;
#if scales
  value *= load_scales(p.first_column + column);
#end
#if bias
  value += load_bias(p.first_column + column);
#end
#if other
  let operand = load_other(at);
  value = select(operand + value, operand * sigmoid(operand) * value, p.finish == FINISH_SILU_GATE);
#else
  value = select(value, gelu(value), p.finish == FINISH_GELU);
#end
  store_result(at, value);
}
