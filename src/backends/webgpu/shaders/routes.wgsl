// A dispatch has the slots that belong to a run of experts, a run of slots and a run of tokens, so that it needs only
// one piece of each tensor. Here, experts, slots and tokens are counted from the start of their run.

#read offsets: u32
#read choices: u32
#parameter top_k: u32
#parameter first_expert: u32
#parameter experts: u32
#parameter first_slot: u32
#parameter slots: u32
#parameter first_token: u32
#parameter tokens: u32
#parameter cuts_tokens: u32

fn offset_of(expert: u32) -> u32 {
  return clamp(offsets[p.first_expert + expert], p.first_slot, p.first_slot + p.slots) - p.first_slot;
}

// A slot's row in a tensor of tokens or of slots.
fn row_of(slot: u32, of_tokens: bool) -> u32 {
  if of_tokens {
    return choices[p.first_slot + slot] / p.top_k - p.first_token;
  }
  return slot;
}

// The first of one expert's slots whose token is not before this one.
fn first_from(slots: vec2u, token: u32) -> u32 {
  var range = slots;
  while range.x < range.y {
    let middle = (range.x + range.y) / 2u;
    let is_before = choices[p.first_slot + middle] < (p.first_token + token) * p.top_k;
    range = select(vec2u(range.x, middle), vec2u(middle + 1u, range.y), is_before);
  }
  return range.x;
}

// The first, and the one after the last.
fn slots_of(expert: u32) -> vec2u {
  let slots = vec2u(offset_of(expert), offset_of(expert + 1u));
  if p.cuts_tokens == 0u {
    return slots;
  }
  return vec2u(first_from(slots, 0u), first_from(slots, p.tokens));
}

// An expert and some of its slots.
struct Group {
  expert: u32,
  first: u32,
  end: u32,
}

var<workgroup> own_group: Group;

// Each expert's slots are cut into bands of `height`. With one number to spare for each expert, its offset alone gives
// the number of its first band.
fn first_band(expert: u32, height: u32) -> u32 { return offset_of(expert) / height + select(0u, expert, height > 1u); }

// The slots from a band's start to the end of its expert. All threads must call it.
fn find_band(band: u32, height: u32, thread: u32) -> Group {
  if thread == 0u {
    own_group = Group();
  }
  workgroupBarrier();
  for (var expert = thread; expert < p.experts; expert += THREADS) {
    let first = first_band(expert, height);
    if first <= band && band < first_band(expert + 1u, height) {
      let slots = slots_of(expert);
      own_group = Group(expert, slots.x + (band - first) * height, slots.y);
    }
  }
  return workgroupUniformLoad(&own_group);
}
