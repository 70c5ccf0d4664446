#include update
#parameter epsilon: f32

fn run(group: u32, thread: u32) {
  let share = table[group];
  let count = elements_to_update(share);
  let factor = scratch[FACTOR];
  let lr = scratch[LR];
  for (var i = thread; i < count; i += THREADS) {
    let at = place_of(share, i);
    let old = weight[at.weight];
    let g = factor * gradient[at.gradient] + share.weight_decay * old;
    let squares = v[at.v] + g * g;
    v[at.v] = squares;
    set_weight(at, old - lr * g / (sqrt(squares) + p.epsilon));
  }
}
