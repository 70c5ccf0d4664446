// Gives each token the sum of its slots, of those that `products` holds. Bound by memory.

#include vector
#read products: Vector
#read slots: u32
#write y: Vector
#parameter first_slot: u32
#parameter count: u32
#parameter tokens: u32
#parameter top_k: u32
#parameter vectors: u32
#parameter accumulate: u32

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  if at >= p.tokens * p.vectors {
    return;
  }
  var sum = Vector();
  if p.accumulate != 0u {
    sum = load_y(at);
  }
  for (var j = 0u; j < p.top_k; j++) {
    let row = slots[at / p.vectors * p.top_k + j] - p.first_slot;
    if row < p.count {
      sum += load_products(row * p.vectors + at % p.vectors);
    }
  }
  store_y(at, sum);
}
