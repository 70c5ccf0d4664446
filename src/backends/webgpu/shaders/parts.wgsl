// The partial sums of weighted_rows.cpp. A shader defines their type, Sum.

#write parts: Sum
#parameter first_sequence: u32
#parameter first_head: u32
#parameter heads: u32
#parameter all_heads: u32
#parameter part_count: u32
#parameter width: u32

// The sequence and the head count from the kernel's first.
fn part_row(sequence: u32, head: u32, part: u32) -> u32 {
  return (((p.first_sequence + sequence) * p.all_heads + p.first_head + head) * p.part_count + part) * p.width;
}
