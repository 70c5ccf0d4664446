// The rows of a state, weighted by a token's keys. An f32 state takes in the token as it is read.

#include weighted_rows
#read weights: f32
alias Sum = f32;

fn weight_at(at: u32) -> Sum { return weights[at]; }

#if scales
#include bytes
#read matrix: u32
#read scales: f32
#parameter block: u32
#parameter first_block: u32
#parameter within_block: u32

fn term(sequence: u32, row: u32, column: u32, weight: Sum) -> Sum {
  let at = row + column;
  let scale = scales[p.first_block + (p.within_block + at - p.matrix_start) / p.block];
  return weight * scale * f32(byte_of(matrix[at / 4u], at));
}
#else
#write matrix: f32
#read values: f32

fn term(sequence: u32, row: u32, column: u32, weight: Sum) -> Sum {
  let before = matrix[row + column];
  matrix[row + column] = before + weight * values[(p.first_sequence + sequence) * p.width + column];
  return weight * before;
}
#end
