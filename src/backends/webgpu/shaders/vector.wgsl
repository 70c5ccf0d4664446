// Rows move as Vectors: four floats where their length allows (VECTORIZED), else one. Arithmetic is always in f32, and
// Stored is the type that activations have in memory.

#if HALF
alias Stored = f16;
#include half
#else
alias Stored = f32;
#end

#if VECTORIZED
alias Vector = vec4f;
alias StoredVector = vec4<Stored>;
const LANES = 4u;
fn narrow(four: vec4f) -> Vector { return four; }
fn total(v: Vector) -> f32 { return (v.x + v.y) + (v.z + v.w); }
fn largest(v: Vector) -> f32 { return max(max(v.x, v.y), max(v.z, v.w)); }
#else
alias Vector = f32;
alias StoredVector = Stored;
const LANES = 1u;
fn narrow(four: vec4f) -> Vector { return four.x; }
fn total(v: Vector) -> f32 { return v; }
fn largest(v: Vector) -> f32 { return v; }
#end

// The columns of a row's nth Vector. Without VECTORIZED, only the first counts.
fn columns_of(n: u32) -> vec4u { return n * LANES + vec4u(0u, 1u, 2u, 3u); }
