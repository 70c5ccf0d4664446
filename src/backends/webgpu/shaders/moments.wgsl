// Adam's two moments, as a pair.

#include update
#parameter beta1: f32
#parameter beta2: f32
#parameter rest1: f32
#parameter rest2: f32

fn advance_moments(at: Place, g: f32) -> vec2f {
  let moments = vec2f(p.beta1 * m[at.m] + p.rest1 * g, p.beta2 * v[at.v] + p.rest2 * g * g);
  m[at.m] = moments.x;
  v[at.v] = moments.y;
  return moments;
}

fn adam_coefficients() -> vec3f { return vec3f(scratch[M_GAIN], scratch[V_GAIN], scratch[EPSILON]); }

fn adam_direction(moments: vec2f, coefficients: vec3f) -> f32 {
  return moments.x * coefficients.x / (sqrt(moments.y) * coefficients.y + coefficients.z);
}
