// A workgroup for each slot. With dy, it is the gradient. Bound by memory.

#include vector
#include sigmoid
#include reduce
#read choices: u32
#read weights: f32
#read gate_up: Vector
#read dy: Vector
#write result: Vector
#write dweights: f32
#parameter vectors: u32

fn run(slot: u32, thread: u32) {
  let choice = choices[slot];
  let weight = weights[choice];
  var dweight = 0.0;
  for (var n = thread; n < p.vectors; n += THREADS) {
    let at = 2u * slot * p.vectors + n;
    let gate = load_gate_up(at);
    let up = load_gate_up(at + p.vectors);
    let opening = sigmoid(gate);
#if dy
    let gradient = load_dy(slot * p.vectors + n) * opening;
    dweight += total(gradient * gate * up);
    store_result(at, weight * gradient * up * (1.0 + gate * (1.0 - opening)));
    store_result(at + p.vectors, weight * gradient * gate);
#else
    store_result(slot * p.vectors + n, weight * gate * opening * up);
#end
  }
#if dy
  let sum = workgroup_sum(dweight, thread);
  if thread == 0u {
    dweights[choice] = sum;
  }
#end
}
