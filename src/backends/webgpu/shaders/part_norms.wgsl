// A workgroup for each part turns the sums that the part's workgroups left into its two norms. Bound by latency.

#include reduce
#include update_scratch
// Each part's first workgroup, and then the total.
#read table: u32
#parameter parts: u32

const THREADS = 256u;

fn run(part: u32, thread: u32) {
  var own = vec2f();
  for (var number = table[part] + thread; number < table[part + 1u]; number += THREADS) {
    own += pair(sums_at(p.parts, number));
  }
  let sums = workgroup_sums(own, thread);
  if thread == 0u {
    set_pair(norms_at(part), sqrt(sums));
  }
}
