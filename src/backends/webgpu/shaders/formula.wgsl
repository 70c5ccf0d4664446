// A thread for each Vector of a formula, whose bindings and `compute` are generated. Bound by memory.
// WGSL leaves the result open outside a function's range, so the limits that formulas rely on are spelled out.

#include vector
#include sigmoid
#include tanh
#parameter count: u32
#parameter vectors: u32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  if at < p.count {
    compute(at / p.vectors, at % p.vectors);
  }
}

fn power(base: Vector, exponent: Vector) -> Vector {
  let is_odd = fract(exponent * 0.5) != Vector();
  let magnitude = select(pow(abs(base), exponent), Vector(), base == Vector());
  return select(select(magnitude, sign(base) * magnitude, is_odd), Vector(1.0), exponent == Vector());
}

// Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
fn error_function(x: Vector) -> Vector {
  let t = 1.0 / (1.0 + 0.3275911 * abs(x));
  let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  return sign(x) * (1.0 - series * exp(-x * x));
}

// WGSL promises sines only within one turn around 0.
fn within_a_turn(x: Vector) -> Vector {
  let turns = round(x * 0.159154943);
  return x - turns * 6.28125 - turns * 0.00193530717;
}
