// Bound by memory.

#write words: u32
#parameter count: u32
#parameter word: u32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  if at < p.count {
    words[at] = p.word;
  }
}
