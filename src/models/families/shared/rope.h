#pragma once

#include <variant>
#include <vector>

#include "models/config_reader.h"
#include "models/gguf_keys.h"

namespace whelp {

/// Rotary position embeddings (RoPE). A scaling reaches a longer context by turning some pairs more slowly.
struct Rope {
  /// Every pair turns `factor` times slower.
  struct Linear {
    double factor = 1;
  };
  /// Llama 3.1's. Pairs that make fewer turns than `low_frequency_factor` in the original context are slowed, and those
  /// above `high_frequency_factor` are not.
  struct Llama3 {
    double factor = 8;
    double low_frequency_factor = 1;
    double high_frequency_factor = 4;
    int64_t original_context = 8192;
  };
  /// Peng et al., 2023. Like Llama3, between `beta_slow` and `beta_fast` turns, but it blends by the pair's index.
  struct Yarn {
    double factor = 1;
    int64_t original_context = 0;
    double beta_fast = 32;
    double beta_slow = 1;
    /// The blend begins and ends at whole pairs.
    bool truncate = true;
  };
  /// LongRoPE. Each pair is slowed by its short factor, or by its long one in a text that outgrows the original
  /// context.
  struct Long {
    std::vector<double> short_factors, long_factors;
    int64_t original_context = 0;
  };
  /// Like Linear, but only a `share` of the pairs turn at all: the fastest.
  struct Proportional {
    double factor = 1;
    double share = 1;
  };

  /// How many of a head's first columns rotate.
  [[nodiscard]] int64_t rotated_size(int64_t head_size) const;
  /// Radians for each position, for each pair of those columns.
  [[nodiscard]] std::vector<double> frequencies(int64_t head_size) const;

  double theta = 10000;
  std::variant<std::monostate, Linear, Llama3, Yarn, Long, Proportional> scaling;
  /// Multiplies the rotated columns of both queries and keys.
  double attention_factor = 1;
  /// partial_rotary_factor
  double rotated_share = 1;
  /// Llama 4's: queries grow with the logarithm of how many times the original context has passed.
  struct QueryGrowth {
    double factor = 0;
    int64_t original_context = 0;
  } query_growth;
};

/// What YaRN multiplies queries and keys by, unless the config says otherwise.
double yarn_attention_factor(double factor, double weight = 1);

/// Sets the options that are about rotating.
void set_rope(nn::AttentionOptions& options, const Rope& rope, int64_t head_size);

/// Phi-3's default for both its context and its original one.
constexpr int64_t kPhiContext = 4096;

/// What a family's class in transformers takes for an absent key, and what it can do.
struct RopeDefaults {
  double theta = 10000;
  /// It follows partial_rotary_factor, and its only scaling is LongRoPE.
  bool as_in_phi = false;
  /// If not 0, it follows partial_rotary_factor, and this is its default.
  double rotated_share = 0;
  /// Further keys of rope_parameters. They are written to rope_scaling as they are, where the family may read them.
  std::vector<const char*> own_keys;
  /// If not null, the JSON that stands in for absent rope_parameters.
  const char* parameters = nullptr;
};
/// Refuses a kind of scaling that whelp lacks.
Rope read_rope(ConfigReader& file, int64_t context, const RopeDefaults& defaults);
/// Refuses settings that do not fit a head of this size. It must come before Rope::frequencies.
void check_rope(const Rope& rope, int64_t head_size);

/// Of a family whose rope_parameters has an entry for each type of layer.
struct LayerRopes {
  Rope full, sliding;
};
/// Also reads the older form: rope_theta and rope_scaling for full attention, and rope_local_base_freq.
LayerRopes read_layer_ropes(ConfigReader& file, int64_t context, double full_theta, double sliding_theta);
/// Of a family that has no older form, and whose only scaling is Rope::Proportional in full attention. Without
/// rope_parameters, a quarter of the pairs turn there.
LayerRopes read_proportional_ropes(ConfigReader& file, double full_theta, double sliding_theta);

/// Adds its keys and tensors, or refuses. `takes_divisors` says that llama.cpp's code for the architecture can divide
/// each pair's frequency by a number from the file.
void add_gguf_rope(GgufLayout& layout, const Rope& rope, int64_t head_size, bool takes_divisors);
/// Those numbers alone, for an architecture that always reads them.
void add_gguf_divisors(GgufLayout& layout, const Rope& rope, int64_t head_size);
constexpr const char* kGgufDivisors = "rope_freqs.weight";
/// The divisor of a pair that does not rotate.
constexpr double kNeverTurns = 1e30;

/// The way back: rope_theta, rope_scaling and partial_rotary_factor. It takes divisors for Llama 3's scaling.
nlohmann::json rope_from_gguf(GgufKeys& keys, int head_size);
/// The entry of rope_parameters whose Rope::Proportional has the file's divisors.
nlohmann::json proportional_rope_from_gguf(GgufKeys& keys);

}  // namespace whelp
