// Cross-entropy, its gradient or both. A workgroup for each token; bound by memory. A thread touches only its own
// logits, so the gradient may overwrite them.

#include vector
#include reduce
#read logits: Vector
#read targets: u32
#read dtotal: f32
#write dlogits: Vector
#write losses: f32
#parameter vectors: u32
#parameter classes: u32
#if CAPPED
#include tanh
#parameter soft_cap: f32
#end

// `yes` in the lanes where `condition` holds.
fn either(no: f32, yes: Vector, condition: vec4<bool>) -> Vector { return narrow(select(vec4f(no), vec4f(yes), condition)); }

#if CAPPED
fn capped(x: Vector) -> Vector { return p.soft_cap * hyperbolic_tangent(x / p.soft_cap); }
fn slope_of_cap(x: Vector) -> Vector {
  let share = hyperbolic_tangent(x / p.soft_cap);
  return 1.0 - share * share;
}
#else
fn capped(x: Vector) -> Vector { return x; }
fn slope_of_cap(x: Vector) -> Vector { return Vector(1.0); }
#end

fn logit(start: u32, n: u32) -> Vector { return either(LOWEST, capped(load_logits(start + n)), columns_of(n) < vec4u(p.classes)); }

fn run(token: u32, thread: u32) {
  let start = token * p.vectors;
  let label = vec4u(targets[token]);
  let has_label = label.x < p.classes;

  var own_top = LOWEST;
  var own_sum = 0.0;
  var own_target = 0.0;
  for (var n = thread; n < p.vectors; n += THREADS) {
    let values = logit(start, n);
    let top = max(own_top, largest(values));
    own_sum = own_sum * exp(own_top - top) + total(exp(values - top));
    own_top = top;
    own_target += total(either(0.0, values, columns_of(n) == label));
  }
  let top = workgroup_max(own_top, thread);
  let sums = workgroup_sums(vec2f(own_sum * exp(own_top - top), own_target), thread);

#if losses
  if thread == 0u {
    losses[token] = select(0.0, top - sums.y + log(sums.x), has_label);
  }
#end
#if dlogits
  for (var n = thread; n < p.vectors; n += THREADS) {
    let gradient = exp(logit(start, n) - top) / sums.x - either(0.0, Vector(1.0), columns_of(n) == label);
    store_dlogits(start + n, select(Vector(), dtotal[0] * gradient * slope_of_cap(load_logits(start + n)), has_label));
  }
#end
}
