// With MEASURE it advances the momentum and sums the directions' squares. Without, it writes them normalised.

#include update
#write directions: Vector
#parameter momentum: f32
#parameter rest: f32
#parameter nesterov: u32
#parameter epsilon: f32

fn blend(velocity: f32, g: f32) -> f32 { return p.momentum * velocity + p.rest * g; }
fn direction_of(velocity: f32, g: f32) -> f32 { return select(velocity, blend(velocity, g), p.nesterov != 0u); }

fn run(group: u32, thread: u32) {
  let share = table[group];
  let count = elements_to_update(share);
  let factor = scratch[FACTOR];
#if MEASURE
  var squares = 0.0;
  for (var i = thread; i < count; i += THREADS) {
    let at = place_of(share, i);
    let g = factor * gradient[at.gradient];
    let velocity = blend(m[at.m], g);
    m[at.m] = velocity;
    let direction = direction_of(velocity, g);
    squares += direction * direction;
  }
  leave_sums(share, vec2f(squares), thread);
#else
  let gain = 1.0 / max(scratch[norms_at(share.part)], p.epsilon);
  for (var i = thread; i < share.count; i += THREADS) {
    let at = place_of(share, i);
    store_directions(at.direction, select(0.0, gain * direction_of(m[at.m], factor * gradient[at.gradient]), i < count));
  }
#end
}
