// Reductions over a workgroup, in a fixed order. All its threads must call them, and all get the result.

var<workgroup> reduced: array<vec2f, THREADS>;

fn combine(a: vec2f, b: vec2f, is_max: bool) -> vec2f { return select(a + b, max(a, b), is_max); }

fn reduce(own: vec2f, thread: u32, is_max: bool) -> vec2f {
  workgroupBarrier();
#if SUBGROUPS
  let of_subgroup = select(subgroupAdd(own), subgroupMax(own), is_max);
  if thread == subgroupBroadcastFirst(thread) {
    reduced[subgroup] = of_subgroup;
  }
  let count = subgroup_count;
#else
  let count = 8u;
  reduced[thread] = own;
  workgroupBarrier();
  if thread < count {
    var part = own;
    for (var other = thread + count; other < THREADS; other += count) {
      part = combine(part, reduced[other], is_max);
    }
    reduced[thread] = part;
  }
#end
  workgroupBarrier();
  var all_threads = reduced[0];
  for (var part = 1u; part < count; part++) {
    all_threads = combine(all_threads, reduced[part], is_max);
  }
  return all_threads;
}

fn workgroup_sums(own: vec2f, thread: u32) -> vec2f { return reduce(own, thread, false); }
fn workgroup_sum(own: f32, thread: u32) -> f32 { return reduce(vec2f(own), thread, false).x; }
fn workgroup_max(own: f32, thread: u32) -> f32 { return reduce(vec2f(own), thread, true).x; }
