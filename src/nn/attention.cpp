#include <algorithm>
#include <array>
#include <cmath>

#include "core/rotation.h"
#include "graph/functions.h"
#include "graph/primitives.h"
#include "nn/cache.h"
#include "nn/call.h"
#include "nn/parameters.h"
#include "whelp/nn.h"

namespace whelp::nn {
namespace {

whelp::Value times(whelp::Value x, double factor) { return factor == 1 ? x : x * factor; }

/// One layer's options, checked and filled in.
class Attention {
 public:
  Attention(const Call& call, AttentionOptions options) : options_(std::move(options)) {
    if (options_.key_heads == 0) options_.key_heads = options_.heads;
    call.require_whole_rows();
    call.require_size("heads", heads(), kMaxHeads);
    call.require(kv_heads() > 0 && heads() % kv_heads() == 0, "heads ({}) must be a multiple of the KV heads ({})",
                 heads(), kv_heads());
    call.require_rate(options_.dropout);
    call.require(options_.window >= 0, "window must be 0 or more, not {}", options_.window);
    if (options_.qk_norm) call.require_norm(options_.qk_norm_epsilon, options_.qk_norm_offset);
    call.require(options_.scale >= 0 && std::isfinite(options_.scale), "scale must be 0 or more, not {}",
                 options_.scale);
    call.require(options_.rotary_scale > 0 && std::isfinite(options_.rotary_scale),
                 "rotary_scale must be above 0, not {}", options_.rotary_scale);
    call.require(rotates() || (options_.rotary_size == 0 && options_.rotary_scale == 1),
                 "rotary_size and rotary_scale need rotary_base or rotary_frequencies");
    is_combined_ = call.step.inputs.size() == 1;
    find_head_size(call);
    find_frequencies(call);
  }

  [[nodiscard]] Value record(Call& call) const {
    if (options_.qk_norm) {
      const std::string norm = fmt::format("rms_norm of {}{}", head_size_, describe_offset(options_.qk_norm_offset));
      for (const char* part : {"q_norm", "k_norm"}) call.claim(norm, {}, part);
    }
    call.step.memory = {LayerMemory::Kind::kv_cache, window()};
    call.label(call.inner_name("heads"));
    return call.gives({1, heads() * head_size_}, [*this](const Site& site) { return attend(site); }, details());
  }

 private:
  [[nodiscard]] int heads() const { return options_.heads; }
  [[nodiscard]] int kv_heads() const { return options_.key_heads; }
  [[nodiscard]] int32_t window() const { return options_.window == 0 ? kNoWindow : options_.window; }
  [[nodiscard]] bool rotates() const { return options_.rotary_base != 0 || !options_.rotary_frequencies.empty(); }
  [[nodiscard]] int64_t rotary_size() const { return options_.rotary_size == 0 ? head_size_ : options_.rotary_size; }
  [[nodiscard]] bool rotates_a_part() const { return rotary_size() < head_size_; }
  /// Whether queries and keys change on their way in.
  [[nodiscard]] bool transforms() const { return rotates() || options_.qk_norm || query_factor() != 1; }

  /// The queries carry rotary_scale for the keys too.
  [[nodiscard]] double rotary_factor() const { return options_.rotary_scale * options_.rotary_scale; }
  /// The kernels divide the scores by the root of a head's size, and the queries make up for any other scale.
  [[nodiscard]] double query_factor() const {
    const double factor = options_.scale == 0 ? 1 : options_.scale * std::sqrt(static_cast<double>(head_size_));
    return static_cast<float>(rotates_a_part() ? factor : factor * rotary_factor());
  }

  void find_head_size(const Call& call) {
    const int64_t width = call.rows().width;
    const int parts = is_combined_ ? heads() + 2 * kv_heads() : heads();
    call.require(width % parts == 0, "a width of {} does not divide among {} heads", width, parts);
    head_size_ = width / parts;
    call.require_size("a head's size", head_size_, op::Attention::kMaxHeadSize);
    if (is_combined_) return;
    const int64_t kv_width = kv_heads() * head_size_;
    call.require(call.rows(1).width == kv_width && call.rows(2).width == kv_width,
                 "keys and values must be {} heads of {}, so {} wide, not {} and {}", kv_heads(), head_size_, kv_width,
                 call.rows(1).width, call.rows(2).width);
  }

  void find_frequencies(const Call& call) {
    if (is_combined_ && !transforms()) return;
    call.require(head_size_ % 2 == 0,
                 "with rotary embeddings, qk_norm, a scale or separate queries, keys and values a head's size must be "
                 "even, not {}",
                 head_size_);
    call.require(rotary_size() > 0 && rotary_size() <= head_size_ && rotary_size() % 2 == 0,
                 "rotary_size must be even and from 2 to a head's size, {}, not {}", head_size_, rotary_size());
    const int64_t pairs = rotary_size() / 2;
    const double base = options_.rotary_base;
    call.require(base == 0 || (base >= 1 && std::isfinite(base)), "rotary_base must be 0, or at least 1, not {}", base);
    frequencies_ = options_.rotary_frequencies;
    call.require(base == 0 || frequencies_.empty(), "it takes rotary_base or rotary_frequencies, not both");
    if (base != 0) frequencies_ = geometric_frequencies(pairs, base);
    call.require(!rotates() || std::ssize(frequencies_) == pairs, "{} of {} need {} rotary_frequencies, not {}",
                 rotates_a_part() ? "rotated parts" : "heads", rotary_size(), pairs, frequencies_.size());
    call.require(
        std::ranges::all_of(frequencies_, [](double radians) { return radians >= 0 && std::isfinite(radians); }),
        "rotary_frequencies must be finite, and 0 or more");
    // At frequencies of 0 nothing turns.
    frequencies_.resize(head_size_ / 2);
  }

  [[nodiscard]] std::string details() const {
    std::string text = fmt::format("{} {}", heads(), kv_heads());
    if (!is_combined_ || options_.rotary_base != 0) text += ' ' + detail(options_.rotary_base);
    for (const double radians : options_.rotary_frequencies) text += ' ' + detail(radians);
    if (options_.window != 0) text += fmt::format(" window {}", options_.window);
    if (options_.qk_norm)
      text += " qk_norm " + detail(options_.qk_norm_epsilon) + describe_offset(options_.qk_norm_offset);
    if (options_.scale != 0) text += " scale " + detail(options_.scale);
    if (rotates_a_part()) text += fmt::format(" rotary_size {}", rotary_size());
    if (options_.rotary_scale != 1) text += " rotary_scale " + detail(options_.rotary_scale);
    return text;
  }

  [[nodiscard]] whelp::Value gain(const Site& site, std::string_view norm, whelp::Value x, double factor) const {
    if (!options_.qk_norm) return {};
    return norm_gain(site.scope / norm, x, head_size_, options_.qk_norm_offset, factor);
  }

  /// The kernel pairs each column of a head's first half with one of its second, so each half gets a half of the
  /// rotated columns and then a half of the others. Scores do not depend on an order that queries and keys share.
  [[nodiscard]] whelp::Value paired(whelp::Value rows, double factor) const {
    const int64_t rotated = rotary_size() / 2;
    const int64_t others = head_size_ / 2 - rotated;
    const std::vector<whelp::Value> parts = whelp::split(rows, std::array{rotated, rotated, others, others});
    return whelp::concat(std::array{times(parts[0], factor), parts[2], times(parts[1], factor), parts[3]});
  }

  /// Queries or keys, ready to be rotated.
  [[nodiscard]] whelp::Value prepared(const Site& site, std::string_view norm, whelp::Value x, double factor,
                                      double factor_of_rotated) const {
    if (!options_.qk_norm) x = times(x, factor);
    if (!options_.qk_norm && !rotates_a_part()) return x;
    whelp::Value rows = reshape(x, {x.type().elements() / head_size_, head_size_});
    if (options_.qk_norm) rows = rms_norm(rows, gain(site, norm, rows, factor), options_.qk_norm_epsilon);
    if (rotates_a_part()) rows = paired(rows, factor_of_rotated);
    return reshape(rows, x.type().shape);
  }

  /// As op::Attention takes it.
  [[nodiscard]] whelp::Value qkv(const Site& site) const {
    const Pass& pass = site.pass();
    if (is_combined_ && !transforms()) return site[0];
    const bool takes_one_kernel = !rotates_a_part() && (options_.qk_norm || query_factor() == 1);
    if (is_combined_ && pass.stacked && site.columns(0).is_whole() && takes_one_kernel) {
      const whelp::Value query_weight = gain(site, "q_norm", site[0], query_factor());
      const whelp::Value key_weight = gain(site, "k_norm", site[0], 1);
      return qk_rotary({frequencies_, heads(), kv_heads(), options_.qk_norm ? options_.qk_norm_epsilon : 0}, site[0],
                       pass.positions, query_weight, key_weight);
    }
    const int64_t kv_width = kv_heads() * head_size_;
    const std::vector<whelp::Value> parts = is_combined_
                                                ? site.columns(0).split({heads() * head_size_, kv_width, kv_width})
                                                : std::vector{site[0], site[1], site[2]};
    const whelp::Value queries = prepared(site, "q_norm", parts[0], query_factor(), rotary_factor());
    const whelp::Value keys = prepared(site, "k_norm", parts[1], 1, 1);
    return rotary(queries, keys, parts[2], pass.positions, frequencies_);
  }

  [[nodiscard]] whelp::Value attend(const Site& site) const {
    const whelp::Value all = qkv(site);
    const int group = heads() / kv_heads();
    if (site.pass().taps != nullptr) {
      site.pass().taps->push_back({.heads = heads(), .group = group, .qkv = all, .window = window()});
    }
    // Blocks that share a scope for their weights must still have a KV cache each.
    return self_attention(site.scope / site.index, all, {heads(), options_.dropout, group, window()});
  }

  AttentionOptions options_;
  bool is_combined_ = false;
  int64_t head_size_ = 0;
  std::vector<double> frequencies_;
};

}  // namespace

Value causal_attention(const Scope& scope, const Value& queries, const Value& keys, const Value& values,
                       const AttentionOptions& options) {
  Call call("causal_attention", scope, queries, keys, values);
  return Attention(call, options).record(call);
}

Value causal_attention(const Scope& scope, const Value& qkv, const AttentionOptions& options) {
  Call call("causal_attention", scope, qkv);
  return Attention(call, options).record(call);
}

}  // namespace whelp::nn
