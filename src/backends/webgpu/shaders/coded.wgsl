// What encode and decode share: a thread for each word of codes. Rows or columns share out the scales. Bound by memory.

#include vector
#read scales: u32
#parameter values_start: u32
#parameter codes_start: u32
#parameter scales_start: u32
#parameter rows: u32
#parameter columns: u32
#parameter first_row: u32
#parameter rows_per_scale: u32
#parameter columns_per_scale: u32
#parameter offset: i32

const THREADS = 256u;

struct Word {
  at: u32,
  row: u32,
  first_column: u32,
  first_value: u32,
  // The rest is padding.
  lanes: u32,
}

fn scale_bits(word: Word, lane: u32) -> u32 {
  let shared_by_rows = (p.first_row + word.row) / p.rows_per_scale;
  return scales[p.scales_start + shared_by_rows + (word.first_column + lane) / p.columns_per_scale];
}

fn run(group: u32, thread: u32) {
  let index = group * THREADS + thread;
  let words = ceil_div(p.columns, 4u);
  let row = index / words;
  let column = index % words * 4u;
  if row < p.rows {
    let first_value = p.values_start + row * p.columns + column;
    convert(Word(p.codes_start / 4u + index, row, column, first_value, min(p.columns - column, 4u)));
  }
}
