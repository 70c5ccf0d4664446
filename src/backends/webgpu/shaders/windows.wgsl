// A workgroup's share of an operation on many tensors; see windows.h. Kernels that use it are bound by memory.

struct Share {
  count: u32,
  weight_decay: f32,
  part: u32,
  // The workgroup's number among those of all the operation's kernels.
  number: u32,
  // In each window. NOWHERE if this part lacks that tensor.
  starts: array<u32, WINDOWS>,
}

#read table: Share

const THREADS = 256u;
const NOWHERE = 0xffffffffu;
