#include moments

fn run(group: u32, thread: u32) {
  let share = table[group];
  let count = elements_to_update(share);
  let factor = scratch[FACTOR];
  let lr = scratch[LR];
  let coefficients = adam_coefficients();
  for (var i = thread; i < count; i += THREADS) {
    let at = place_of(share, i);
    let kept = weight[at.weight] * (1.0 - lr * share.weight_decay);
    let moments = advance_moments(at, factor * gradient[at.gradient]);
    set_weight(at, kept - lr * adam_direction(moments, coefficients));
  }
}
