// What the delta rule's shaders hand each other. A record is one token of one value head. It has a row of SIZE floats
// in each field, with zeros past the head's size, and the fields lie one after another. The names are those of
// op::DeltaRuleGrad.

#include vector
// Heads are counted through all sequences. This dispatch has so many value heads from `first_head` on.
#parameter first_head: u32
#parameter heads: u32
#parameter length: u32
#parameter value_heads: u32
#parameter group: u32
#parameter key_size: u32
#parameter value_size: u32
// Of floats.
#parameter field_stride: u32
#parameter first_field: u32

const THREADS = 32u;
const Q = 0u;
const K = 1u;
const DY = 2u;
const ERROR = 3u;
const DCHANGE = 4u;
const A = 5u;
const B = 6u;
const C = 7u;

// Before the fields come four scalars for each record: the decay, beta, and whether it starts a document or is padding.
const DECAY = 0u;
const BETA = 1u;
const STARTS = 2u;
const IS_PADDING = 3u;

fn start_of(field: u32, record: u32) -> u32 { return p.first_field + field * p.field_stride + record * SIZE; }

fn sequence_of(record: u32) -> u32 { return (p.first_head + record / p.length) / p.value_heads; }
fn head_of(record: u32) -> u32 { return (p.first_head + record / p.length) % p.value_heads; }
fn token_of(record: u32) -> u32 { return sequence_of(record) * p.length + record % p.length; }
// In log_decay and beta.
fn gate_index(record: u32) -> u32 { return token_of(record) * p.value_heads + head_of(record); }

// Where a record's queries, keys and values begin in qkv.
fn qkv_starts(record: u32) -> vec3u {
  let key_width = p.value_heads / p.group * p.key_size;
  let key_column = head_of(record) / p.group * p.key_size;
  let row = token_of(record) * (2u * key_width + p.value_heads * p.value_size);
  return row + vec3u(key_column, key_width + key_column, 2u * key_width + head_of(record) * p.value_size);
}
