// GELU's tanh form, as x · sigmoid(2u). The argument is clamped, because WGSL does not define an overflow.

const GELU_LINEAR = 1.5957691216f;  // 2 √(2 / π)
const GELU_CUBIC = GELU_LINEAR * 0.044715f;

fn gelu_bounded(x: Vector) -> Vector { return clamp(x, Vector(-9.5), Vector(9.5)); }

fn gelu_gate(bounded: Vector) -> Vector {
  return 1.0 / (1.0 + exp(-bounded * (GELU_LINEAR + GELU_CUBIC * bounded * bounded)));
}

fn gelu(x: Vector) -> Vector { return x * gelu_gate(gelu_bounded(x)); }

fn gelu_slope(x: Vector) -> Vector {
  let bounded = gelu_bounded(x);
  let gate = gelu_gate(bounded);
  return gate + gate * (1.0 - gate) * x * (GELU_LINEAR + 3.0 * GELU_CUBIC * bounded * bounded);
}
