// The scale of each row's codes, by a workgroup for each. Bound by memory.

#include vector
#include exact
#read values: Vector
#write scales: u32
#parameter vectors: u32
#parameter qmax: u32
#parameter least_scale: f32

var<workgroup> of_row: atomic<u32>;

fn run(row: u32, thread: u32) {
  // wgpu-native does not clear workgroup memory.
  if thread == 0u {
    atomicStore(&of_row, 0u);
  }
  workgroupBarrier();
  var own = 0u;
  for (var n = thread; n < p.vectors; n += THREADS) {
    let bits = bitcast<vec4u>(vec4f(load_values(row * p.vectors + n)));
#for lane 4
    own = max(own, magnitude_bits(bits[{lane}]));
#end
  }
  atomicMax(&of_row, own);
  workgroupBarrier();
  if thread == 0u {
    scales[row] = scale_for(atomicLoad(&of_row), p.qmax, p.least_scale);
  }
}
