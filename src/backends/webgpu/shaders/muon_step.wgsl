#include update
#read directions: Vector
#parameter gain: f32

fn run(group: u32, thread: u32) {
  let share = table[group];
  let count = elements_to_update(share);
  let lr = scratch[LR];
  for (var i = thread; i < count; i += THREADS) {
    let at = place_of(share, i);
    set_weight(at, weight[at.weight] * (1.0 - lr * share.weight_decay) - lr * p.gain * load_directions(at.direction));
  }
}
