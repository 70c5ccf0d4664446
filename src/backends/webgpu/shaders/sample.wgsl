// The sampling of core/sampling.h, with a workgroup for each row and no sort. The first pass turns the penalized logits
// into ranks, which are integers in the same order; each thread reads back only its own. Bound by the latency of
// memory, so a thread takes four quads of tokens at a time.

#include finite
#include reduce
#include scramble
#read logits: u32
#read settings: Sampling
#write positions: i32
#write seen: u32
#write tokens: i32
#write ranks: vec4u
#parameter classes: u32
#parameter columns: u32
#parameter spread: f32

struct Sampling {
  temperature: f32,
  top_k: i32,
  top_p: f32,
  min_p: f32,
  repetition_penalty: f32,
  key_low: u32,
  key_high: u32,
  dropped: u32,
}

struct Row {
  sampling: Sampling,
  position: i32,
}

// A token, with the rank of its logit or of its noisy score.
struct Pick {
  rank: u32,
  token: u32,
}

const THREADS = 256u;
const BROKEN = -1;
const SIGN = 0x80000000u;
// Padding has rank 0, and a NaN the highest.
const LEAST_FINITE_RANK = ~(SIGN | INFINITY_BITS) + 1u;
const INFINITE_RANK = SIGN | INFINITY_BITS;

var<workgroup> shared_row: Row;
var<workgroup> shared_pair: vec2u;
var<workgroup> highest_rank: atomic<u32>;
var<workgroup> first_token: atomic<u32>;
var<workgroup> digit_counts: array<atomic<u32>, THREADS>;
// For each 16 digits together.
var<workgroup> coarse_counts: array<atomic<u32>, 16>;

// Of a row's ranks, in quads.
var<private> start: u32;
var<private> quads: u32;

fn ranks_of(bits: vec4u) -> vec4u {
  let magnitude = bits & vec4u(~SIGN);
  let ordered = select(bits | vec4u(SIGN), ~bits, bits > vec4u(SIGN));
  return select(ordered, vec4u(~0u), magnitude > vec4u(INFINITY_BITS));
}

// Padding and −∞ become the lowest finite number.
fn logits_of(four: vec4u) -> vec4f {
  let finite = max(four, vec4u(LEAST_FINITE_RANK));
  return bitcast<vec4f>(select(~finite, finite ^ vec4u(SIGN), finite >= vec4u(SIGN)));
}

// A quad's tokens lie THREADS apart, so that neighbouring threads read neighbouring logits.
fn tokens_of(quad: u32) -> vec4u {
  return quad / THREADS * 4u * THREADS + quad % THREADS + THREADS * vec4u(0u, 1u, 2u, 3u);
}

fn rank_of(token: u32) -> u32 {
  return ranks[start + token / (4u * THREADS) * THREADS + token % THREADS][token / THREADS % 4u];
}

// The logarithms of the weights.
fn gaps_of(four: vec4u, top: f32, temperature: f32) -> vec4f {
  return max((logits_of(four) - top) / temperature, vec4f(LOWEST));
}

// A thread meets its tokens in order, so of equal ranks it keeps the first.
fn better(so_far: Pick, four: vec4u, quad: u32) -> Pick {
  var best = so_far;
#for i 4
  if four[{i}] > best.rank {
    best = Pick(four[{i}], tokens_of(quad)[{i}]);
  }
#end
  return best;
}

fn best_of_all(own: Pick, thread: u32) -> Pick {
  if thread == 0u {
    atomicStore(&highest_rank, 0u);
    atomicStore(&first_token, ~0u);
  }
  workgroupBarrier();
  atomicMax(&highest_rank, own.rank);
  workgroupBarrier();
  if own.rank == atomicLoad(&highest_rank) {
    atomicMin(&first_token, own.token);
  }
  workgroupBarrier();
  if thread == 0u {
    shared_pair = vec2u(atomicLoad(&highest_rank), atomicLoad(&first_token));
  }
  let best = workgroupUniformLoad(&shared_pair);
  return Pick(best.x, best.y);
}

fn penalized_ranks(row: u32, quad: u32, penalty: f32) -> vec4u {
  let four = min(tokens_of(quad), vec4u(p.classes - 1u));
  var bits = vec4u();
  var words = vec4u();
#for i 4
  bits[{i}] = logits[row * p.columns + four[{i}]];
  words[{i}] = seen[row * ceil_div(p.classes, 32u) + four[{i}] / 32u];
#end
  let logit = bitcast<vec4f>(bits);
  let penalized = bitcast<vec4u>(select(logit * penalty, logit / penalty, logit > vec4f()));
  let is_seen = ((words >> (four % 32u)) & vec4u(1u)) != vec4u();
  let changes = is_seen & ((bits & vec4u(~SIGN)) < vec4u(INFINITY_BITS));
  return select(vec4u(), ranks_of(select(bits, penalized, changes)), four == tokens_of(quad));
}

// Stores the ranks, and returns the best of this thread's.
fn rank_logits(row: u32, penalty: f32, thread: u32) -> Pick {
  var best = Pick();
  for (var quad = thread; quad < quads; quad += 4u * THREADS) {
#for i 4
    let four{i} = penalized_ranks(row, quad + {i}u * THREADS, penalty);
#end
#for i 4
    ranks[start + quad + {i}u * THREADS] = four{i};
    best = better(best, four{i}, quad + {i}u * THREADS);
#end
  }
  return best;
}

fn count_digits(four: vec4u, low: u32, high: u32, shift: u32) {
  let counted = (four >= vec4u(low)) & (four <= vec4u(high));
  for (var i = 0u; i < select(0u, 4u, any(counted)); i++) {
    if counted[i] {
      let digit = (four[i] >> shift) % THREADS;
      atomicAdd(&digit_counts[digit], 1u);
      atomicAdd(&coarse_counts[digit / 16u], 1u);
    }
  }
}

// A radix select, a byte at a time, in which each thread looks after one digit.
fn kth_rank(k: u32, own_best: u32, thread: u32) -> u32 {
  // Every thread has a token that reaches the least of their best ranks. That leaves few to count.
  let bound = select(0u, ~best_of_all(Pick(~own_best, 0u), thread).rank, k <= THREADS);
  var prefix = 0u;
  var wanted = k;
  for (var byte = 0u; byte < 4u; byte++) {
    let shift = 24u - 8u * byte;
    atomicStore(&digit_counts[thread], 0u);
    atomicStore(&coarse_counts[thread % 16u], 0u);
    workgroupBarrier();
    for (var quad = thread; quad < quads; quad += 4u * THREADS) {
#for i 4
      let four{i} = ranks[start + quad + {i}u * THREADS];
#end
#for i 4
      count_digits(four{i}, max(prefix, bound), prefix | (~0u >> (8u * byte)), shift);
#end
    }
    workgroupBarrier();
    var above = 0u;
    for (var i = 0u; i < 16u; i++) {
      above += select(0u, atomicLoad(&coarse_counts[i]), i > thread / 16u);
      above += select(0u, atomicLoad(&digit_counts[thread / 16u * 16u + i]), i > thread % 16u);
    }
    if above < wanted && wanted <= above + atomicLoad(&digit_counts[thread]) {
      shared_pair = vec2u(prefix | (thread << shift), wanted - above);
    }
    let found = workgroupUniformLoad(&shared_pair);
    prefix = found.x;
    wanted = found.y;
  }
  return prefix;
}

fn gumbel(bits: vec4u) -> vec4f {
  let u = min((vec4f(bits) + 0.5) * 0x1p-32f, vec4f(1.0 - 0x1p-24f));
  // WGSL has no log1p, and near 1 its log is good only to an absolute error.
  let series = u * (1.0 + u * (0.5 + u * (1.0 / 3.0 + u * (0.25 + u * (0.2 + u * (1.0 / 6.0 + u / 7.0))))));
  return -log(select(-log(1.0 - u), series, u < vec4f(0.125)));
}

// The best noisy score among the tokens that reach a rank and min-p.
fn noisy_best(row: Row, least: u32, top: f32, thread: u32) -> u32 {
  let s = row.sampling;
  let counter = vec4u(s.dropped + u32(row.position));
  let offset = scramble(counter, vec4u(s.key_low), vec4u(s.key_high));
  let salt = scramble(counter, vec4u(s.key_high), vec4u(~s.key_low));
  let least_gap = min(log(max(s.min_p, exp(-p.spread))), 0.0);
  var best = Pick();
  for (var quad = thread; quad < quads; quad += 4u * THREADS) {
#for i 4
    let four{i} = ranks[start + quad + {i}u * THREADS];
#end
#for i 4
    let gaps{i} = gaps_of(four{i}, top, s.temperature);
    let kept{i} = (four{i} >= vec4u(least)) & (gaps{i} >= vec4f(least_gap));
    if any(kept{i}) {
      let scores = gaps{i} + gumbel(scramble(tokens_of(quad + {i}u * THREADS), offset, salt));
      best = better(best, select(vec4u(), ranks_of(bitcast<vec4u>(scores)), kept{i}), quad + {i}u * THREADS);
    }
#end
  }
  return best_of_all(best, thread).token;
}

// The weights of the tokens that reach each of two ranks.
fn weights_from(least: vec2u, top: f32, temperature: f32, thread: u32) -> vec2f {
  var own = vec2f();
  for (var quad = thread; quad < quads; quad += 4u * THREADS) {
#for i 4
    let four{i} = ranks[start + quad + {i}u * THREADS];
    let weights{i} = exp(gaps_of(four{i}, top, temperature));
    own += vec2f(dot(weights{i}, vec4f(four{i} >= least.xxxx)), dot(weights{i}, vec4f(four{i} >= least.yyyy)));
#end
  }
  return workgroup_sums(own, thread);
}

fn sample_token(row: Row, top_rank: u32, own_best: u32, thread: u32) -> u32 {
  let s = row.sampling;
  let top = logits_of(vec4u(top_rank)).x;
  var least = LEAST_FINITE_RANK;
  if s.top_k > 0 && u32(s.top_k) < p.classes {
    least = max(least, kth_rank(u32(s.top_k), own_best, thread));
  }
  // The winner among more tokens than top-p keeps is the winner among those too, if it is one of them. If it is not,
  // neither is any token that ranks no higher.
  var pivot = least;
  var token = 0u;
  loop {
    token = noisy_best(row, pivot, top, thread);
    if s.top_p >= 1.0 {
      break;
    }
    if thread == token % THREADS {
      shared_pair.x = rank_of(token);
    }
    let rank = workgroupUniformLoad(&shared_pair).x;
    let weights = weights_from(vec2u(rank + 1u, least), top, s.temperature, thread);
    if thread == 0u {
      shared_pair.x = u32(rank < top_rank && rank >= pivot && weights.x >= s.top_p * weights.y);
    }
    if workgroupUniformLoad(&shared_pair).x == 0u {
      break;
    }
    pivot = rank + 1u;
  }
  return token;
}

fn run(index: u32, thread: u32) {
  if thread == 0u {
    shared_row = Row(settings[index], positions[index]);
    tokens[index] = select(BROKEN, 0, shared_row.position < 0);
  }
  let row = workgroupUniformLoad(&shared_row);
  if row.position < 0 {
    return;
  }
  quads = ceil_div(p.classes, 16u * THREADS) * 4u * THREADS;
  start = index * quads;
  let own_best = rank_logits(index, row.sampling.repetition_penalty, thread);
  let top = best_of_all(own_best, thread);
  if top.rank < LEAST_FINITE_RANK || top.rank >= INFINITE_RANK {
    return;
  }
  var token = top.token;
  if row.sampling.temperature > 0.0 {
    token = sample_token(row, top.rank, own_best.rank, thread);
  }
  storageBarrier();
  if thread == 0u {
    tokens[index] = i32(token);
    seen[index * ceil_div(p.classes, 32u) + token / 32u] |= 1u << (token % 32u);
    positions[index] = row.position + 1;
  }
}
