// Codes to floats.

#include coded
#include bytes
#read codes: u32
#write values: Vector

fn convert(word: Word) {
  let four = codes[word.at];
  for (var lane = 0u; lane < word.lanes; lane++) {
    store_values(word.first_value + lane, f32(byte_of(four, lane) + p.offset) * bitcast<f32>(scale_bits(word, lane)));
  }
}
