// whelp_blocks_probe TYPE
//
// Reads blocks of a type, as in "q4_k", and writes their weights in f32, for the test against the gguf package.

#include <algorithm>
#include <iostream>
#include <iterator>
#include <string>

#include "core/host_tensor.h"

int main(int argc, char** argv) {
  using namespace whelp;  // NOLINT(google-build-using-namespace)
  const std::string_view name = argc == 2 ? argv[1] : "";
  const auto* type = std::ranges::find(kBlockTypes, name, [](DType dtype) { return format_as(dtype); });
  if (type == kBlockTypes.end()) return 2;
  const std::string bytes(std::istreambuf_iterator<char>(std::cin), {});
  const TensorView blocks{{*type, {std::ssize(bytes) / size_of(*type), block_of(*type)}},
                          std::as_bytes(std::span(bytes))};
  const HostTensor weights = blocks.to(DType::f32);
  std::cout.write(weights.as<char>().data(), std::ssize(weights.bytes));
}
