#include update
#parameter momentum: f32
#parameter undampened: f32
#parameter nesterov: u32

fn run(group: u32, thread: u32) {
  let share = table[group];
  let count = elements_to_update(share);
  let factor = scratch[FACTOR];
  let lr = scratch[LR];
#if m
  let is_first = scratch[IS_FIRST] != 0.0;
#end
  for (var i = thread; i < count; i += THREADS) {
    let at = place_of(share, i);
    let old = weight[at.weight];
    var direction = factor * gradient[at.gradient] + share.weight_decay * old;
#if m
    let velocity = select(p.momentum * m[at.m] + p.undampened * direction, direction, is_first);
    m[at.m] = velocity;
    direction = select(velocity, direction + p.momentum * velocity, p.nesterov != 0u);
#end
    set_weight(at, old - lr * direction);
  }
}
