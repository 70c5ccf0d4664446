// With MEASURE it advances the moments, and sums the squares of the weights and of their update. Without, it works that
// update out again and takes it.

#include moments
#parameter max_trust: f32

fn run(group: u32, thread: u32) {
  let share = table[group];
  let count = elements_to_update(share);
  let coefficients = adam_coefficients();
#if MEASURE
  let factor = scratch[FACTOR];
  var squares = vec2f();
  for (var i = thread; i < count; i += THREADS) {
    let at = place_of(share, i);
    let old = weight[at.weight];
    let moments = advance_moments(at, factor * gradient[at.gradient]);
    let change = adam_direction(moments, coefficients) + share.weight_decay * old;
    squares += vec2f(old * old, change * change);
  }
  leave_sums(share, squares, thread);
#else
  let norms = pair(norms_at(share.part));
  let lr = scratch[LR] * select(1.0, min(norms.x / norms.y, p.max_trust), all(norms > vec2f()));
  for (var i = thread; i < count; i += THREADS) {
    let at = place_of(share, i);
    let old = weight[at.weight];
    set_weight(at, old - lr * (adam_direction(vec2f(m[at.m], v[at.v]), coefficients) + share.weight_decay * old));
  }
#end
}
