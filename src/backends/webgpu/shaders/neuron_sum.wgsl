// The rows of a neuron matrix, in floats or in packed codes.

#include weighted_rows

#if PACKED
#include packed_matrix
#include bytes
#read weights: u32
#parameter offset: i32
alias Sum = i32;

fn weight_at(at: u32) -> Sum { return byte_of(weights[at / 4u], at) + p.offset; }
fn term(sequence: u32, row: u32, column: u32, weight: Sum) -> Sum {
  return weight * byte_of(four_codes(row, column / 4u), column);
}
#else
#read matrix: Vector
#read weights: Vector
alias Sum = f32;

fn weight_at(at: u32) -> Sum { return load_weights(at); }
fn term(sequence: u32, row: u32, column: u32, weight: Sum) -> Sum { return weight * load_matrix(row + column); }
#end
