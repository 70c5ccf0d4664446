// Looks ids up in the `entries` rows of a table from `first_id` on. The first such piece zeroes what it does not find.
// Bound by memory.

#include vector
#read entries: Vector
#read ids: u32
#write y: Vector
#parameter first_id: u32
#parameter entries: u32
#parameter tokens: u32
#parameter vectors: u32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  if at >= p.tokens * p.vectors {
    return;
  }
  let entry = ids[at / p.vectors] - p.first_id;
  if entry < p.entries {
    store_y(at, load_entries(entry * p.vectors + at % p.vectors));
  } else if p.first_id == 0u {
    store_y(at, Vector());
  }
}
