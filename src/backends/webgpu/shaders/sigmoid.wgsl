// The argument is clamped, because WGSL does not define an overflow.
fn sigmoid(x: Vector) -> Vector { return 1.0 / (1.0 + exp(min(-x, Vector(80.0)))); }
