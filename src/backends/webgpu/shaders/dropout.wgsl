// The masks of core/dropout_mask.h, four lanes at a time. Without a key, nothing is dropped.

struct DropoutRows {
  offset: vec4u,
  salt: vec4u,
}

#if dropout_key
#include scramble
#read dropout_key: u32
#parameter dropout_stream: u32
#parameter dropout_threshold: u32
#parameter dropout_scale: f32
#parameter first_token: u32

fn dropout_rows(tokens: vec4u, head: u32) -> DropoutRows {
  let stream = vec4u(p.dropout_stream + head);
  let low = vec4u(dropout_key[0]);
  let high = vec4u(dropout_key[1]);
  let first = scramble(stream, low, high);
  let second = scramble(stream, high, ~low);
  let counters = tokens + dropout_key[2] + p.first_token;
  return DropoutRows(scramble(counters, first, second), scramble(counters, second, ~first));
}

fn dropout_factors(rows: DropoutRows, columns: vec4u) -> vec4f {
  let keeps = scramble(columns, rows.offset, rows.salt) >= vec4u(p.dropout_threshold);
  return select(vec4f(), vec4f(p.dropout_scale), keeps);
}

// That of core/paired_mask.h.
fn paired_factors(rows: DropoutRows, columns: vec4u) -> vec4f {
  let own = scramble(columns / 2u, rows.offset, rows.salt) << (columns % 2u * 16u);
  return select(vec4f(), vec4f(p.dropout_scale), own >= vec4u(p.dropout_threshold));
}
#else
fn paired_factors(rows: DropoutRows, columns: vec4u) -> vec4f { return vec4f(1.0); }
fn dropout_rows(tokens: vec4u, head: u32) -> DropoutRows { return DropoutRows(); }
fn dropout_factors(rows: DropoutRows, columns: vec4u) -> vec4f { return vec4f(1.0); }
#end
