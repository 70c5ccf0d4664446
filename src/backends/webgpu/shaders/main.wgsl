// The entry point of every shader. Each defines THREADS and `run`, and sees its workgroups as one row, however the
// grid was folded.

#parameter grid_width: u32
#parameter workgroups: u32

#if SUBGROUPS
var<private> subgroup: u32;
var<private> subgroup_count: u32;
#end

@compute @workgroup_size(THREADS)
fn main(
  @builtin(workgroup_id) id: vec3u,
  @builtin(local_invocation_index) thread: u32,
#if SUBGROUPS
  @builtin(subgroup_id) own_subgroup: u32,
  @builtin(num_subgroups) all_subgroups: u32,
#end
) {
#if SUBGROUPS
  subgroup = own_subgroup;
  subgroup_count = all_subgroups;
#end
  let group = id.y * p.grid_width + id.x;
  if group < p.workgroups {
    run(group, thread);
  }
}

// The lowest score. WGSL may assume that no infinity exists.
const LOWEST = -1e30f;

fn ceil_div(count: u32, unit: u32) -> u32 { return (count + unit - 1u) / unit; }
