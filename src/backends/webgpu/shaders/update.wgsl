// What the optimizers share. Each unscales, clips, decays, updates and rounds into the copy in one pass.

#include vector
#include windows
#include update_scratch
#read gradient: f32
#write weight: f32
#write m: f32
#write v: f32
#write copy: Vector

// One element's place in each window.
struct Place {
  weight: u32,
  gradient: u32,
  m: u32,
  v: u32,
  copy: u32,
  direction: u32,
}

fn place_of(share: Share, i: u32) -> Place {
  let starts = share.starts;
  let in_copy = select(starts[4] + i, NOWHERE, starts[4] == NOWHERE);
  return Place(starts[0] + i, starts[1] + i, starts[2] + i, starts[3] + i, in_copy, starts[5] + i);
}

// None in a step that is skipped.
fn elements_to_update(share: Share) -> u32 { return select(share.count, 0u, scratch[SKIPPED] != 0.0); }

#if weight
fn set_weight(at: Place, value: f32) {
  weight[at.weight] = value;
#if copy
  if at.copy != NOWHERE {
    store_copy(at.copy, value);
  }
#end
}
#end

#if MEASURE
#include reduce
#parameter parts: u32

fn leave_sums(share: Share, own: vec2f, thread: u32) {
  let sums = workgroup_sums(own, thread);
  if thread == 0u {
    set_pair(sums_at(p.parts, share.number), sums);
  }
}
#end
