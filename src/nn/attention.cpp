#include <algorithm>
#include <cmath>

#include "core/rotation.h"
#include "graph/functions.h"
#include "nn/cache.h"
#include "nn/call.h"
#include "nn/parameters.h"
#include "whelp/nn.h"

namespace whelp::nn {
namespace {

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
    if (options_.qk_norm) call.require_epsilon(options_.qk_norm_epsilon);
    is_combined_ = call.step.inputs.size() == 1;
    find_head_size(call);
    find_frequencies(call);
  }

  [[nodiscard]] Value record(Call& call) const {
    if (options_.qk_norm) {
      for (const char* part : {"q_norm", "k_norm"}) call.claim(fmt::format("rms_norm of {}", head_size_), {}, part);
    }
    call.step.memory = {LayerMemory::Kind::kv_cache, window()};
    call.label(call.inner_name("heads"));
    return call.gives({1, heads() * head_size_}, [*this](const Site& site) { return attend(site); }, details());
  }

 private:
  [[nodiscard]] int heads() const { return options_.heads; }
  [[nodiscard]] int kv_heads() const { return options_.key_heads; }
  [[nodiscard]] int32_t window() const { return options_.window == 0 ? kNoWindow : options_.window; }
  /// Whether queries and keys change on their way in.
  [[nodiscard]] bool transforms() const {
    return options_.rotary_base != 0 || !options_.rotary_frequencies.empty() || options_.qk_norm;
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
    call.require(
        head_size_ % 2 == 0,
        "with rotary embeddings, qk_norm or separate queries, keys and values a head's size must be even, not {}",
        head_size_);
    const int64_t pairs = head_size_ / 2;
    const double base = options_.rotary_base;
    call.require(base == 0 || (base >= 1 && std::isfinite(base)), "rotary_base must be 0, or at least 1, not {}", base);
    frequencies_ = options_.rotary_frequencies;
    if (frequencies_.empty()) {
      // At frequencies of 0 nothing turns.
      frequencies_ = base == 0 ? std::vector<double>(pairs) : geometric_frequencies(pairs, base);
      return;
    }
    call.require(base == 0, "it takes rotary_base or rotary_frequencies, not both");
    call.require(std::ssize(frequencies_) == pairs, "heads of {} need {} rotary_frequencies, not {}", head_size_, pairs,
                 frequencies_.size());
    call.require(
        std::ranges::all_of(frequencies_, [](double radians) { return radians >= 0 && std::isfinite(radians); }),
        "rotary_frequencies must be finite, and 0 or more");
  }

  [[nodiscard]] std::string details() const {
    std::string text = fmt::format("{} {}", heads(), kv_heads());
    if (!is_combined_ || options_.rotary_base != 0) text += ' ' + detail(options_.rotary_base);
    for (const double radians : options_.rotary_frequencies) text += ' ' + detail(radians);
    if (options_.window != 0) text += fmt::format(" window {}", options_.window);
    if (options_.qk_norm) text += " qk_norm " + detail(options_.qk_norm_epsilon);
    return text;
  }

  [[nodiscard]] whelp::Value norm_weight(const Site& site, std::string_view name) const {
    return options_.qk_norm ? learned_vector(site.scope / name / "weight", head_size_, {1}) : whelp::Value{};
  }

  [[nodiscard]] whelp::Value norm_each_head(const Site& site, std::string_view name, whelp::Value x) const {
    if (!options_.qk_norm) return x;
    const whelp::Value rows = reshape(x, {x.type().elements() / head_size_, head_size_});
    return reshape(rms_norm(rows, norm_weight(site, name), options_.qk_norm_epsilon), x.type().shape);
  }

  /// As op::Attention takes it.
  [[nodiscard]] whelp::Value qkv(const Site& site) const {
    const Pass& pass = site.pass();
    if (is_combined_ && !transforms()) return site[0];
    if (is_combined_ && pass.stacked && site.columns(0).is_whole()) {
      const whelp::Value query_weight = norm_weight(site, "q_norm");
      const whelp::Value key_weight = norm_weight(site, "k_norm");
      return qk_rotary({frequencies_, heads(), kv_heads(), options_.qk_norm ? options_.qk_norm_epsilon : 0}, site[0],
                       pass.positions, query_weight, key_weight);
    }
    const int64_t kv_width = kv_heads() * head_size_;
    const std::vector<whelp::Value> parts = is_combined_
                                                ? site.columns(0).split({heads() * head_size_, kv_width, kv_width})
                                                : std::vector{site[0], site[1], site[2]};
    const whelp::Value queries = norm_each_head(site, "q_norm", parts[0]);
    const whelp::Value keys = norm_each_head(site, "k_norm", parts[1]);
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
