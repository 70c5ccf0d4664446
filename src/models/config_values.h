#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string_view>
#include <vector>

#include "nn/limits.h"

// What the configs of all architectures share. A refusal names the setting, and the caller adds the file.

namespace whelp {

/// From 1 to `most`.
void check_range(std::string_view name, int64_t value, int64_t most);
void check_dropout(float rate);

/// Those that every architecture has.
void check_common_sizes(const auto& config) {
  check_range("the vocabulary", config.vocabulary, kMaxVocabulary);
  check_range("the context", config.context, kMaxContext);
  check_range("the number of layers", config.layers, kMaxLayers);
  check_range("the width", config.width, kMaxWidth);
}

int read_size(const nlohmann::json& file, const char* key, int64_t otherwise);
float read_fraction(const nlohmann::json& file, const char* key, float otherwise);
double read_number(const nlohmann::json& file, const char* key, double otherwise);
bool read_flag(const nlohmann::json& file, const char* key, bool otherwise);

/// Refuses any other value. A setting that is absent has transformers' default, which is what whelp computes.
void expect_setting(const nlohmann::json& file, const char* key, const std::vector<nlohmann::json>& understood);

/// 0.2, and not 0.20000000298023224.
double shortest(float value);

}  // namespace whelp
