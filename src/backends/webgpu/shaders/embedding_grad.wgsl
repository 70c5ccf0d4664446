// There are no float atomics, so a workgroup owns ENTRIES rows and THREADS Vectors of the table, finds the tokens that
// belong there, and adds them in order. Each of `parts` parts of the tokens has a table of its own in `sums`. Bound by
// the latency of memory.

#include vector
#read dy: Vector
#read ids: u32
#write sums: Vector
#parameter first_id: u32
#parameter entries: u32
#parameter tokens: u32
#parameter vectors: u32
#parameter parts: u32

const THREADS = 64u;
const ENTRIES = 16u;

// A bit for each token that belongs here.
var<workgroup> found: array<u32, THREADS>;

fn run(group: u32, thread: u32) {
  let tiles = ceil_div(p.vectors, THREADS);
  let column = group % tiles * THREADS + thread;
  let part = group / tiles % p.parts;
  let first_entry = group / tiles / p.parts * ENTRIES;
  let owned = min(ENTRIES, p.entries - first_entry);
  let part_length = ceil_div(p.tokens, p.parts);
  let end = min((part + 1u) * part_length, p.tokens);

  for (var first = part * part_length; first < end; first += 32u * THREADS) {
    var bits = 0u;
    for (var bit = 0u; bit < 32u; bit++) {
      let token = first + 32u * thread + bit;
      if token < end && ids[token] - p.first_id - first_entry < owned {
        bits |= 1u << bit;
      }
    }
    workgroupBarrier();
    found[thread] = bits;
    workgroupBarrier();
    for (var word = 0u; word < THREADS && column < p.vectors; word++) {
      for (var left = found[word]; left != 0u; left &= left - 1u) {
        let token = first + 32u * word + firstTrailingBit(left);
        sums[(part * p.entries + ids[token] - p.first_id) * p.vectors + column] += load_dy(token * p.vectors + column);
      }
    }
  }
}
