// The weights of GGUF's blocks, as core/blocks.h defines them. The kernel gives block_word(at), and places count bytes.
// A block starts at an even one, so four bytes may lie in two words.

#include vector

fn byte_in_blocks(at: u32) -> u32 { return extractBits(block_word(at / 4u), at % 4u * 8u, 8u); }

fn word_in_blocks(at: u32) -> u32 {
  let first = block_word(at / 4u);
  return select(first, (first >> 16u) | (block_word((at + 2u) / 4u) << 16u), at % 4u != 0u);
}

// Many scales are subnormal, which unpack2x16float may take for 0.
fn half_in_blocks(at: u32) -> f32 {
  let bits = extractBits(block_word(at / 4u), at % 4u * 8u, 16u);
  let magnitude = bits & 0x7fffu;
  let wide = bitcast<f32>((magnitude << 13u) + select(0x38000000u, 0x70000000u, magnitude >= 0x7c00u));
  let value = select(wide, f32(magnitude) * 0x1p-24f, magnitude < 0x400u);
  return select(value, -value, bits != magnitude);
}

// Field i of the BitFields at a place, and four of them from there on.
fn bit_field(at: u32, bits: u32, length: u32, i: u32) -> u32 {
  let per_byte = 8u / bits;
  return extractBits(byte_in_blocks(at + i / (length * per_byte) * length + i % length), i / length % per_byte * bits, bits);
}

fn bit_fields(at: u32, bits: u32, length: u32, i: u32) -> vec4u {
  let per_byte = 8u / bits;
  let word = word_in_blocks(at + i / (length * per_byte) * length + i % length);
  return (vec4u(word) >> (vec4u(0u, 8u, 16u, 24u) + i / length % per_byte * bits)) & vec4u((1u << bits) - 1u);
}

// Of Q5_0 and Q5_1, whose high bits are one word.
fn five_bit_codes(at: u32, i: u32) -> vec4f {
  let high = (vec4u(word_in_blocks(at)) >> (vec4u(0u, 1u, 2u, 3u) + i)) & vec4u(1u);
  return vec4f(bit_fields(at + 4u, 4u, 16u, i) + 16u * high);
}

fn signed_bytes(bytes: vec4u) -> vec4f { return vec4f(bitcast<vec4i>(bytes << vec4u(24u)) >> vec4u(24u)); }

// Of ScalesAndMinima: a scale, or with a skip of 4 a minimum.
fn six_bits(at: u32, g: u32, skip: u32) -> f32 {
  let low = byte_in_blocks(at + g % 4u + skip);
  return f32(select(low & 63u, extractBits(byte_in_blocks(at + g + 4u), skip, 4u) + 16u * (low >> 6u), g >= 4u));
}

fn iq4_levels(indices: vec4u) -> vec4f {
  let odd = (indices & vec4u(4u)) != vec4u();
  let words = select(select(vec4u(0xbfad9881u), vec4u(0xf6eaddcfu), odd),
                     select(vec4u(0x26190d01u), vec4u(0x71594535u), odd), indices >= vec4u(8u));
  return signed_bytes(words >> (indices % 4u * 8u));
}

// Weights i to i + 3 of the block at b, which lie in group g.
fn four_weights(b: u32, i: u32) -> vec4f {
  let g = i / GROUP_WEIGHTS;
#if IS_q4_0
  return half_in_blocks(b) * (vec4f(bit_fields(b + 2u, 4u, 16u, i)) - 8.0);
#end
#if IS_q4_1
  return half_in_blocks(b) * vec4f(bit_fields(b + 4u, 4u, 16u, i)) + half_in_blocks(b + 2u);
#end
#if IS_q5_0
  return half_in_blocks(b) * (five_bit_codes(b + 2u, i) - 16.0);
#end
#if IS_q5_1
  return half_in_blocks(b) * five_bit_codes(b + 4u, i) + half_in_blocks(b + 2u);
#end
#if IS_q8_0
  return half_in_blocks(b) * signed_bytes(bit_fields(b + 2u, 8u, 32u, i));
#end
#if IS_q2_k
  let scale = half_in_blocks(b + 80u) * f32(bit_field(b, 4u, 16u, g));
  return scale * vec4f(bit_fields(b + 16u, 2u, 32u, i)) - half_in_blocks(b + 82u) * f32(bit_field(b, 4u, 16u, g + 16u));
#end
#if IS_q3_k
  let steps = f32(bit_field(b + 96u, 4u, 8u, g) + 16u * bit_field(b + 104u, 2u, 4u, g)) - 32.0;
  return half_in_blocks(b + 108u) * steps * (vec4f(bit_fields(b + 32u, 2u, 32u, i) + 4u * bit_fields(b, 1u, 32u, i)) - 4.0);
#end
#if IS_q4_k
  let codes = vec4f(bit_fields(b + 16u, 4u, 32u, i));
  return half_in_blocks(b) * six_bits(b + 4u, g, 0u) * codes - half_in_blocks(b + 2u) * six_bits(b + 4u, g, 4u);
#end
#if IS_q5_k
  let codes = vec4f(bit_fields(b + 48u, 4u, 32u, i) + 16u * bit_fields(b + 16u, 1u, 32u, i));
  return half_in_blocks(b) * six_bits(b + 4u, g, 0u) * codes - half_in_blocks(b + 2u) * six_bits(b + 4u, g, 4u);
#end
#if IS_q6_k
  let codes = vec4f(bit_fields(b, 4u, 64u, i) + 16u * bit_fields(b + 128u, 2u, 32u, i)) - 32.0;
  return half_in_blocks(b + 208u) * signed_bytes(vec4u(byte_in_blocks(b + 192u + g))) * codes;
#end
#if IS_iq4_nl
  return half_in_blocks(b) * iq4_levels(bit_fields(b + 2u, 4u, 16u, i));
#end
#if IS_iq4_xs
  let steps = f32(bit_field(b + 4u, 4u, 1u, g) + 16u * bit_field(b + 2u, 2u, 1u, g)) - 32.0;
  return half_in_blocks(b) * steps * iq4_levels(bit_fields(b + 8u, 4u, 16u, i));
#end
#if IS_tq2_0
  return half_in_blocks(b + 64u) * (vec4f(bit_fields(b, 2u, 32u, i)) - 1.0);
#end
}

// The Vector at an index, as if the blocks were floats.
fn block_weights(at: u32) -> Vector {
  let first = at * LANES;
  let four = four_weights(first / BLOCK_WEIGHTS * BLOCK_BYTES, first % BLOCK_WEIGHTS / 4u * 4u);
#if VECTORIZED
  return four;
#else
  return four[at % 4u];
#end
}
