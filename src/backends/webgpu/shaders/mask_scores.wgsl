// Clears the scores of linear attention for the tokens that a row's own does not see. Bound by memory.

#write scores: f32
#read positions: i32
#parameter count: u32
#parameter first_row: u32
#parameter heads: u32
#parameter length: u32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  if at >= p.count {
    return;
  }
  let token = (p.first_row + at / p.length) / p.heads;
  let t = token % p.length;
  let s = at % p.length;
#if positions
  let seen = u32(max(positions[token], 0));
#else
  let seen = t;
#end
  if s >= t || t - s > seen {
    scores[at] = 0.0;
  }
}
