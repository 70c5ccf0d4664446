// The slots of the cached forms in graph/ops/recurrent.h.

#if slots
#read slots: vec2u
#write pool: Vector
#parameter pool_rows: u32

fn has_slots(sequence: u32) -> bool { return all(slots[sequence] < vec2u(p.pool_rows)); }
#end
