// A workgroup for each expert, which counts the choices of all lower experts and then puts its own behind those. Each
// thread has consecutive choices. Bound by the latency of the cache.

#read chosen: u32
#write offsets: u32
#write choices: u32
#write slots: u32
#parameter count: u32

const THREADS = 128u;

// Of lower experts, and of this one.
var<workgroup> counts: array<vec2u, THREADS>;

fn run(expert: u32, thread: u32) {
  let share = ceil_div(p.count, THREADS);
  let end = min((thread + 1u) * share, p.count);
  var own = vec2u();
  for (var choice = thread * share; choice < end; choice++) {
    own += vec2u(u32(chosen[choice] < expert), u32(chosen[choice] == expert));
  }
  counts[thread] = own;
  workgroupBarrier();

  var slot = 0u;
  for (var other = 0u; other < THREADS; other++) {
    slot += counts[other].x + select(0u, counts[other].y, other < thread);
  }
  for (var choice = thread * share; choice < end; choice++) {
    if chosen[choice] == expert {
      choices[slot] = choice;
      slots[choice] = slot;
      slot++;
    }
  }
  if thread == THREADS - 1u {
    offsets[expert + 1u] = slot;
  }
  if thread == 0u && expert == 0u {
    offsets[0] = 0u;
  }
}
