// The hash of core/dropout_mask.h, four lanes at a time.

fn scramble(counter: vec4u, offset: vec4u, salt: vec4u) -> vec4u {
  var bits = counter + offset;
  bits = (bits ^ (bits >> vec4u(17u))) * 0xed5ad4bbu;
  bits = (bits ^ (bits >> vec4u(11u)) ^ salt) * 0xac4c1b51u;
  bits = (bits ^ (bits >> vec4u(15u))) * 0x31848babu;
  return bits ^ (bits >> vec4u(14u));
}
