// Replaces some bits of one word.

#write words: u32
#parameter at: u32
#parameter mask: u32
#parameter bits: u32

const THREADS = 1u;

fn run(group: u32, thread: u32) {
  words[p.at] = (words[p.at] & ~p.mask) | p.bits;
}
