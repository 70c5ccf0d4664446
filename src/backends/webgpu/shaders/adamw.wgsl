#include moments

fn run(group: u32, thread: u32) {
  let share = table[group];
  let count = elements_to_update(share);
  let factor = scratch[FACTOR];
  let rate = scratch[RATE];
  let coefficients = adam_coefficients();
  for (var i = thread; i < count; i += THREADS) {
    let at = place_of(share, i);
    let kept = weight[at.weight] * (1.0 - rate * share.weight_decay);
    let moments = advance_moments(at, factor * gradient[at.gradient]);
    set_weight(at, kept - rate * adam_direction(moments, coefficients));
  }
}
