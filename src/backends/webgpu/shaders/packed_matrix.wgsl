// A matrix of codes in 8, 2 or 1 bits; see core/low_bit.h.

#read matrix: u32
#parameter bits: u32

// The nth four codes of the row that starts at a byte, as four i8.
fn four_codes(row_start: u32, n: u32) -> u32 {
  let first_bit = 4u * n * p.bits;
  let fields = extractBits(matrix[row_start / 4u + first_bit / 32u], first_bit % 32u, 4u * p.bits);
  let of_two_bits = (fields | (fields << 6u) | (fields << 12u) | (fields << 18u)) & 0x03030303u;
  let of_one_bit = (fields * 0x00408102u) & 0x02020202u;
  // Each byte less 1, without borrowing from the next.
  let small = (select(of_one_bit, of_two_bits, p.bits == 2u) + 0x7f7f7f7fu) ^ 0x80808080u;
  return select(small, fields, p.bits == 8u);
}
