// The argument is clamped, because some drivers divide one overflow by another.
fn hyperbolic_tangent(x: Vector) -> Vector { return tanh(select(x, sign(x) * 10.0, abs(x) > Vector(10.0))); }
