// Floats to codes.

#include coded
#include exact
#read values: Vector
#write codes: u32
#parameter lowest: i32
#parameter highest: i32
#parameter to_even: u32
#parameter signs_only: u32
#parameter pads_rows: u32

fn convert(word: Word) {
  // What follows the last code of a state is not its own.
  var four = 0u;
  if word.lanes < 4u && p.pads_rows == 0u {
    four = codes[word.at];
  }
  for (var lane = 0u; lane < word.lanes; lane++) {
    let bits = bitcast<u32>(load_values(word.first_value + lane));
    let magnitude = magnitude_of(bits);
    let steps = select(steps_of(magnitude, scale_bits(word, lane), p.to_even != 0u), 1, p.signs_only != 0u);
    let code = clamp(select(steps, -steps, magnitude > 0u && bits != magnitude), p.lowest, p.highest);
    four = insertBits(four, bitcast<u32>(code - p.offset), 8u * lane, 8u);
  }
  codes[word.at] = four;
}
