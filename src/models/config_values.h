#pragma once

#include <cstdint>
#include <initializer_list>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "nn/limits.h"
#include "whelp/nn.h"
#include "whelp/settings.h"

// What all configs share. A refusal names the key, and the caller adds the file.

namespace whelp {

/// From 1 to `most`.
void check_range(std::string_view name, int64_t value, int64_t most);
/// Those that every family has.
void check_sizes(const nn::Sizes& sizes, int64_t most_heads);
void check_epsilon(float epsilon);
/// Of two of a run's settings.
void check_multiple(const SettingValues& run, const std::string& whole, const std::string& part);

int read_size(const nlohmann::json& file, const char* key, int64_t otherwise);
float read_fraction(const nlohmann::json& file, const char* key, float otherwise);
double read_number(const nlohmann::json& file, const char* key, double otherwise);
bool read_flag(const nlohmann::json& file, const char* key, bool otherwise);

/// Refuses any other value. A setting that is absent has transformers' default, which is what whelp computes.
void expect_setting(const nlohmann::json& file, const char* key, const std::vector<nlohmann::json>& understood);

/// Of an object within a config, which a refusal calls `what`.
void check_keys(const nlohmann::json& object, std::string_view what, std::initializer_list<std::string_view> required,
                std::initializer_list<std::string_view> optional);

/// 0.2, and not 0.20000000298023224.
double shortest(float value);

}  // namespace whelp
