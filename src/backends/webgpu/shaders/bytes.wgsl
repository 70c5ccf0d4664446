// WGSL has no i8, so such tensors are arrays of words.

// Element `at` of a tensor, from the word that holds it.
fn byte_of(word: u32, at: u32) -> i32 { return extractBits(bitcast<i32>(word), at % 4u * 8u, 8u); }
