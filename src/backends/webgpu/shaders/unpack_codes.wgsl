// A thread for each word of codes. Bound by memory.

#include packed_matrix
#write codes: u32
#parameter rows: u32
#parameter columns: u32
#parameter row_bytes: u32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  let words = ceil_div(p.columns, 4u);
  if at < p.rows * words {
    let n = at % words;
    codes[at] = extractBits(four_codes(at / words * p.row_bytes, n), 0u, 8u * min(p.columns - 4u * n, 4u));
  }
}
