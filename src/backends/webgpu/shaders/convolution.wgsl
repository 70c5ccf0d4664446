// The convolution, its gradient (with dy) and its cached form (with slots). A thread takes one channel down a span of a
// sequence. Its vec4s have an element for each tap, by how far back that is. Bound by memory.

#include vector
#include sigmoid
#include slots
#read x: Vector
#read weight: f32
#read bias: f32
#read positions: i32
#read dy: Vector
// y, or dx.
#write result: Vector
// Each span's sums.
#write weight_parts: f32
#write bias_parts: f32
#parameter sequences: u32
#parameter length: u32
#parameter channels: u32
#parameter taps: u32
#parameter silu: u32

const THREADS = 64u;
const HALO = 3;

var<private> sequence: u32;
var<private> channel: u32;

fn place(t: i32) -> u32 { return (sequence * p.length + u32(t)) * p.channels + channel; }
fn tap_index(row: u32, back: u32) -> u32 { return (row + 1u) * p.taps - 1u - back; }

fn position_of(t: i32) -> i32 {
#if positions
  return positions[sequence * p.length + u32(t)];
#else
  return t;
#end
}

#if slots
// Of the row that is so far before a sequence's first.
fn in_slot(slot: u32, t: i32) -> u32 { return u32(i32((slot + 1u) * (p.taps - 1u)) + t) * p.channels + channel; }
fn is_padding(t: i32) -> bool { return position_of(t) < 0 || !has_slots(sequence); }
#end

fn x_at(t: i32) -> f32 {
  if t >= 0 {
    return load_x(place(t));
  }
#if slots
  if t > -i32(p.taps) && position_of(0) > 0 && has_slots(sequence) {
    return load_pool(in_slot(slots[sequence].x, t));
  }
#end
  return 0.0;
}

// The taps that a token uses.
fn seen_by(t: i32) -> vec4<bool> {
#if slots
  return vec4u(0u, 1u, 2u, 3u) < vec4u(p.taps);
#else
  return vec4i(0, 1, 2, 3) <= vec4i(min(clamp(position_of(t), 0, t), i32(p.taps) - 1));
#end
}

fn run(group: u32, thread: u32) {
  let spans = ceil_div(p.length, SPAN);
  let index = group * THREADS + thread;
  channel = index % p.channels;
  sequence = index / p.channels / spans;
  if sequence >= p.sequences {
    return;
  }
  let first = i32(index / p.channels % spans * SPAN);
  let end = min(first + i32(SPAN), i32(p.length));
  var weights = vec4f();
  for (var back = 0u; back < p.taps; back++) {
    weights[back] = weight[tap_index(channel, back)];
  }
#if bias
  let offset = bias[channel];
#else
  let offset = 0.0;
#end
  var rows = vec4f(x_at(first - 1), x_at(first - 2), x_at(first - 3), 0.0);

#if dy
  // Of the rows. The oldest is complete once the newest token has added to it.
  var drows = vec4f();
  var dweights = vec4f();
  var dbias = 0.0;
  for (var t = first; t < end + HALO; t++) {
    drows = vec4f(0.0, drows.xyz);
    if t < i32(p.length) {
      rows = vec4f(x_at(t), rows.xyz);
      let seen = seen_by(t);
      let sum = offset + dot(weights, select(vec4f(), rows, seen));
      let gate = sigmoid(sum);
      let dsum = load_dy(place(t)) * select(1.0, gate + sum * gate * (1.0 - gate), p.silu != 0u);
      drows += select(vec4f(), dsum * weights, seen);
      if t < end {
        dweights += select(vec4f(), dsum * rows, seen);
        dbias += dsum;
      }
    }
    if t - HALO >= first {
      store_result(place(t - HALO), drows.w);
    }
  }
#if weight_parts
  for (var back = 0u; back < p.taps; back++) {
    weight_parts[tap_index(index, back)] = dweights[back];
  }
#end
#if bias_parts
  bias_parts[index] = dbias;
#end
#else
  for (var t = first; t < end; t++) {
    rows = vec4f(x_at(t), rows.xyz);
    let sum = offset + dot(weights, select(vec4f(), rows, seen_by(t)));
    var y = select(sum, sum * sigmoid(sum), p.silu != 0u);
#if slots
    y = select(y, 0.0, is_padding(t));
#end
    store_result(place(t), y);
  }
#end

#if slots
  // Only the first span reads the slot, so it writes it too.
  if first > 0 || is_padding(0) {
    return;
  }
  var tokens = i32(p.length);
  while is_padding(tokens - 1) {
    tokens--;
  }
  for (var t = 1 - i32(p.taps); t < 0; t++) {
    store_pool(in_slot(slots[sequence].y, t), x_at(tokens + t));
  }
#end
}
