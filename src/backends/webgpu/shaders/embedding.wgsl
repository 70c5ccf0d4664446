// Looks ids up in the `entries` rows of a table from `first_id` on. The first such piece zeroes what it does not find.
// Bound by memory.

#include vector
#read ids: u32
#if WORDS
// WGSL has no bf16, so pairs of those move as words.
#read entries: u32
#write y: u32
#else
#read entries: Vector
#write y: Vector
#end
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
  let found = entry < p.entries;
  if !found && p.first_id != 0u {
    return;
  }
  let place = select(0u, entry, found) * p.vectors + at % p.vectors;
#if WORDS
  y[at] = select(0u, entries[place], found);
#else
  store_y(at, select(Vector(), load_entries(place), found));
#end
}
