// What the matmuls of dots.cpp share: for each head, m vectors x times n rows of a matrix, both k long.

#include vector
#parameter m: u32
#parameter n: u32
#parameter k: u32
#parameter x_start: u32
#parameter x_head: u32
#parameter x_m: u32
#parameter matrix_start: u32
#parameter matrix_head: u32
#parameter matrix_n: u32
#parameter result_start: u32
#parameter result_head: u32
#parameter result_m: u32

fn x_row(head: u32, token: u32) -> u32 { return p.x_start + head * p.x_head + token * p.x_m; }
fn matrix_row(head: u32, neuron: u32) -> u32 { return p.matrix_start + head * p.matrix_head + neuron * p.matrix_n; }
// From result_start on.
fn result_row(head: u32, token: u32) -> u32 { return head * p.result_head + token * p.result_m; }

#if x_scales
#read x_scales: f32
#read matrix_scales: f32
#parameter first_token: u32
#parameter first_head: u32
#parameter x_heads: u32
#parameter rows_per_scale: u32
#parameter heads_per_scale: u32

fn scale_of(head: u32, token: u32) -> f32 {
  let row = (p.first_token + token) * p.x_heads + (p.first_head + head) % p.x_heads;
  return x_scales[row / p.rows_per_scale] * matrix_scales[(p.first_head + head) / p.heads_per_scale];
}
#end
