// Blocks of 4 × 4 floats in registers. Element [i][j] is in row i and column j.

// sums[i][j] + left[i] · right[j]
fn add_outer(sums: mat4x4f, left: vec4f, right: vec4f) -> mat4x4f {
  return mat4x4f(
    fma(left.xxxx, right, sums[0]), fma(left.yyyy, right, sums[1]),
    fma(left.zzzz, right, sums[2]), fma(left.wwww, right, sums[3]));
}

// sums[i][j] + Σ left[k][i] · right[k][j]
fn add_outers(sums: mat4x4f, left: mat4x4f, right: mat4x4f) -> mat4x4f {
  let two = add_outer(add_outer(sums, left[0], right[0]), left[1], right[1]);
  return add_outer(add_outer(two, left[2], right[2]), left[3], right[3]);
}
