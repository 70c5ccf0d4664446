// A workgroup tallies the magnitudes in a row of `weights`, or else a matrix's tallies into its scale. A mean that is off
// in its last bit changes some codes of a large matrix, so the sum is kept in 64 bits. Bound by memory.

#include exact
#read weights: u32
#write tallies: Tally
#write scales: u32
#parameter count: u32
#if weights
#parameter first_row: u32
#else
#parameter size: u32
#parameter from_largest: u32
#parameter least_scale: f32
#end

// The sum is sum · 2^exponent, low half first. The largest term fills the low half.
struct Tally {
  sum: vec2u,
  exponent: i32,
  peak: u32,
}

const THREADS = 64u;
const NOT_FINITE = 255 - 150 - 8;

var<workgroup> of_threads: array<Tally, THREADS>;

fn shifted(sum: vec2u, by: u32) -> vec2u {
  if by >= 32u {
    return vec2u(select(0u, sum.y >> (by - 32u), by < 64u), 0u);
  }
  return (sum >> vec2u(by)) | vec2u((sum.y << 1u) << (31u - by), 0u);
}

fn add(a: Tally, b: Tally) -> Tally {
  let exponent = max(a.exponent, b.exponent);
  let first = shifted(a.sum, u32(exponent - a.exponent));
  let sum = first + shifted(b.sum, u32(exponent - b.exponent));
  return Tally(sum + vec2u(0u, u32(sum.x < first.x)), exponent, max(a.peak, b.peak));
}

fn tally_of(bits: u32) -> Tally {
  let magnitude = magnitude_bits(bits);
  return Tally(vec2u(significand_of(magnitude) << 8u, 0u), exponent_of(magnitude) - 8, magnitude);
}

fn run(group: u32, thread: u32) {
  var tally = tally_of(0u);
  for (var n = thread; n < p.count; n += THREADS) {
#if weights
    tally = add(tally, tally_of(weights[group * p.count + n]));
#else
    tally = add(tally, tallies[group * p.count + n]);
#end
  }
  of_threads[thread] = tally;
  workgroupBarrier();
  if thread > 0u {
    return;
  }
  for (var other = 1u; other < THREADS; other++) {
    tally = add(tally, of_threads[other]);
  }
#if weights
  tallies[p.first_row + group] = tally;
#else
  let mean = select(rounded_ratio(tally.sum, tally.exponent, p.size), INFINITY_BITS, tally.exponent == NOT_FINITE);
  let from_peak = p.from_largest != 0u || !is_finite(tally.peak);
  scales[group] = scale_for(select(mean, tally.peak, from_peak), select(1u, 127u, from_peak), p.least_scale);
#end
}
