#include "io/gguf_format.h"

#include <fmt/format.h>

#include <charconv>

namespace whelp {

std::optional<GgufShard> GgufShard::parse(std::string_view name) {
  constexpr std::string_view kEnding = "-00001-of-00003.gguf";
  constexpr size_t kDigits = 5;
  if (name.size() < kEnding.size()) return std::nullopt;
  GgufShard shard{std::string(name.substr(0, name.size() - kEnding.size()))};
  const auto read = [&](char last_digit, int& number) {
    const char* end = &name[shard.stem.size() + kEnding.find(last_digit) + 1];
    std::from_chars(end - kDigits, end, number);
  };
  read('1', shard.number);
  read('3', shard.count);
  if (shard.number < 1 || shard.number > shard.count || shard.name_of(shard.number) != name) return std::nullopt;
  return shard;
}

std::string GgufShard::name_of(int other) const { return fmt::format("{}-{:05}-of-{:05}.gguf", stem, other, count); }

}  // namespace whelp
