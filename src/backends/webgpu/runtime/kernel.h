#pragma once

#include <map>
#include <string>
#include <vector>

#include "backends/webgpu/runtime/gpu.h"

namespace whelp::webgpu {

/// A size, a switch or a factor.
struct Number {
  template <typename T>
  Number(T number) : value(static_cast<double>(number)) {}  // NOLINT(google-explicit-constructor)
  Number() = default;

  double value = 0;
};

/// One dispatch of a file in shaders/, as plain data.
struct Kernel {
  std::string shader;
  /// Compiled in, so each combination is a pipeline of its own. Sizes are parameters instead.
  std::map<std::string, Number> constants;
  /// An empty slice counts as absent.
  std::map<std::string, Slice> buffers;
  std::map<std::string, Number> parameters;
  /// Any number: the grid is folded to fit.
  int64_t workgroups = 1;
  double flops = 0;
  /// If there is one, it becomes the buffer "table".
  std::vector<uint32_t> table;
  /// More lines, which follow the shader's.
  std::string generated;
};

/// Expands a kernel's shader into WGSL and lays out its arguments. Shaders are WGSL with these lines added:
///
///     #include NAME              another file of shaders/, unless it is there already
///     #read NAME: TYPE           an array of TYPE, if the kernel has that buffer; likewise #write
///     #parameter NAME: TYPE      a u32, i32 or f32, read as p.NAME
///     #if NAME … [#else …] #end  on a constant being nonzero, or on the kernel having a buffer
///     #for i COUNT … #end        a copy for each number below a constant or a literal, in place of {i}
///
/// An array of Vector (see shaders/vector.wgsl) is in f32 or f16, as its slice is. Where it may be either, a shader
/// uses load_NAME(at) and store_NAME(at, value), which convert, or stored_NAME(at), which does not. The constant HALF
/// tells whether any slice is in f16. One such array that is only read may also be blocks, which those two decode.
///
/// WebGPU does not let one dispatch bind a buffer both read-only and writable, nor a writable range twice. So an input
/// that shares a buffer with an output is declared writable, and names for the same range become one.
Job assemble(const Kernel& kernel, const Limits& limits);

}  // namespace whelp::webgpu
