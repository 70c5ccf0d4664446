// A thread for each word of the result, whatever the type of its elements. Bound by scattered reads.

#read x: u32
#write y: u32
#parameter bits: u32
#parameter first_target: u32
#parameter targets: u32
#parameter first_source: u32
#parameter sources: u32
#for axis 4
#parameter size_{axis}: u32
#parameter stride_{axis}: u32
#parameter taken_{axis}: u32
#end

const THREADS = 256u;

fn run(group: u32, thread: u32) {
  let at = group * THREADS + thread;
  let per_word = 32u / p.bits;
  if at * per_word >= p.targets {
    return;
  }
  let sizes = vec4u(p.size_0, p.size_1, p.size_2, p.size_3);
  let steps = vec4u(sizes.y * sizes.z * sizes.w, sizes.z * sizes.w, sizes.w, 1u);
  let lanes = min(per_word, p.targets - at * per_word);
  var word = select(insertBits(y[at], 0u, 0u, lanes * p.bits), y[at], p.first_source > 0u);
  for (var lane = 0u; lane < lanes; lane++) {
    let place = vec4u(p.first_target + at * per_word + lane) / steps % sizes;
    let source = dot(place, vec4u(p.stride_0, p.stride_1, p.stride_2, p.stride_3)) - p.first_source;
    if source < p.sources && all(place < vec4u(p.taken_0, p.taken_1, p.taken_2, p.taken_3)) {
      word |= extractBits(x[source / per_word], source % per_word * p.bits, p.bits) << (lane * p.bits);
    }
  }
  y[at] = word;
}
