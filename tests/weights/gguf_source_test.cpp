#include <gtest/gtest.h>

#include <cstring>
#include <tuple>

#include "io/files.h"
#include "io/gguf_file.h"
#include "models/registry.h"
#include "support/bad_input.h"
#include "support/temp_folder.h"
#include "weights/gguf_model.h"
#include "weights/model_store.h"

namespace whelp {
namespace {

/// Most of a header is the vocabulary, so this also aims at the few values that size a model.
std::string with_damaged_header(const std::filesystem::path& path, Random& random) {
  std::string bytes = read_file(path);
  const GgufFile file(path);
  if (random.below(2) == 0) {
    size_t header = bytes.size();
    for (const auto& [name, tensor] : file.tensors()) header -= tensor.bytes.size();
    return mutated(bytes.substr(0, header), random) + bytes.substr(header);
  }
  constexpr std::array<int32_t, 10> kTelling{0, 1, 2, 3, 7, 64, 1000, 1 << 20, INT32_MAX, -1};
  const auto& [key, value] = *std::next(file.values().begin(), random.below(std::ssize(file.values())));
  const size_t at = bytes.find(value.bytes, bytes.find(key) + key.size() + sizeof(uint32_t));
  std::memcpy(&bytes[at], &kTelling[random.below(kTelling.size())], std::min(value.bytes.size(), sizeof(int32_t)));
  return bytes;
}

void read_whole(const std::filesystem::path& path) {
  const ModelStore store(path);
  for (const Parameter& parameter : store.parameters()) EXPECT_EQ(store.weight(parameter).type.shape, parameter.shape);
  std::ignore = store.base_fingerprint();
  std::ignore = store.tokenizer().encode("a wolf", {.framed = true});
}

TEST(GgufSource, AMutatedFileOfAnyFamilyIsReadOrRefused) {
  const TempFolder folder;
  Random random(20);
  const std::array<std::string_view, 1> text{"a wolf and a whelp and a wolf and a moon"};
  const std::unique_ptr<Tokenizer> tokenizer = learn_tokenizer(text, 264);
  const Mix* mix = find_mix("q4_0");
  int refused = 0;
  for (const Family& family : families()) {
    if (family.from_gguf.config == nullptr) continue;
    SCOPED_TRACE(family.model_type);
    const SettingValues sizes{{"layers", 2},        {"heads", 2},    {"key_heads", 1}, {"width", 32},
                              {"hidden", 32},       {"context", 16}, {"experts", 4},   {"experts_per_token", 2},
                              {"expert_hidden", 32}};
    const auto ones = [](const Parameter& parameter) -> StoredWeight {
      HostTensor weight = HostTensor::zeros({DType::f32, stored_shape(parameter)});
      std::ranges::fill(weight.as<float>(), 1.0F);
      return weight;
    };
    const Architecture model = Architecture::from_scratch(family, tokenizer->size(), sizes);
    write_gguf_model(folder / "whole.gguf", model, *tokenizer, ones, block_types(model, *mix), mix);
    read_whole(folder / "whole.gguf");
    for (int trial = 0; trial < 40; ++trial) {
      try {
        read_whole(folder.write("damaged.gguf", with_damaged_header(folder / "whole.gguf", random)));
      } catch (const InputError&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 200);
}

}  // namespace
}  // namespace whelp
