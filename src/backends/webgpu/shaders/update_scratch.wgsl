// An optimizer's scratch: the step's coefficients, then two norms for each part, then two sums for each workgroup.

#write scratch: f32

const SKIPPED = 0u;
const FACTOR = 1u;
const LR = 2u;
const IS_FIRST = 3u;
// With these, Adam's direction is m · M_GAIN / (√v · V_GAIN + EPSILON).
const M_GAIN = 4u;
const V_GAIN = 5u;
const EPSILON = 6u;

fn norms_at(part: u32) -> u32 { return 8u + 2u * part; }
fn sums_at(parts: u32, workgroup_number: u32) -> u32 { return norms_at(parts + workgroup_number); }

fn pair(at: u32) -> vec2f { return vec2f(scratch[at], scratch[at + 1u]); }

fn set_pair(at: u32, value: vec2f) {
  scratch[at] = value.x;
  scratch[at + 1u] = value.y;
}
