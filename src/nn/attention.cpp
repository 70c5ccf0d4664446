#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/rotation.h"
#include "graph/functions.h"
#include "graph/primitives.h"
#include "nn/cache.h"
#include "nn/call.h"
#include "nn/limits.h"
#include "nn/parameters.h"
#include "nn/text_lengths.h"
#include "whelp/nn.h"

namespace whelp::nn {
namespace {

whelp::Value times(whelp::Value x, double factor) { return factor == 1 ? x : x * factor; }

bool is_rate(double number) { return number >= 0 && std::isfinite(number); }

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
    check_long_context(call);
  }

  [[nodiscard]] Value record(Call& call) {
    if (options_.qk_norm) {
      const std::string norm = fmt::format("rms_norm of {}{}", head_size_, describe_offset(options_.qk_norm_offset));
      for (const char* part : {"q_norm", "k_norm"}) call.claim(norm, {}, part);
    }
    call.step.memory = {LayerMemory::Kind::kv_cache, window()};
    if (has_long_frequencies()) call.step.memory->longest_short_text = options_.original_context;
    cache_ = call.cache_for(cached_contents(call.step));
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

  /// The kernels divide the scores by the root of a head's size, and the queries make up for any other scale.
  [[nodiscard]] double query_factor() const {
    return static_cast<float>(options_.scale == 0 ? 1 : options_.scale * std::sqrt(static_cast<double>(head_size_)));
  }
  [[nodiscard]] op::Rotary rope() const {
    op::Rotary rope{head_size_, frequencies_, static_cast<float>(options_.rotary_scale)};
    if (options_.original_context != 0) rope.original_context = static_cast<int32_t>(options_.original_context);
    rope.long_frequencies = options_.long_frequencies;
    rope.query_growth = static_cast<float>(options_.query_growth);
    return rope;
  }
  [[nodiscard]] bool has_long_frequencies() const { return !options_.long_frequencies.empty(); }
  [[nodiscard]] whelp::Value lengths(const Pass& pass) const {
    return has_long_frequencies() ? text_lengths(pass, options_.original_context) : whelp::Value{};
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
    call.require(std::ranges::all_of(frequencies_, is_rate), "rotary_frequencies must be finite, and 0 or more");
  }

  void check_long_context(const Call& call) const {
    if (!has_long_frequencies() && options_.query_growth == 0) return;
    call.require(rotates(), "long_frequencies and query_growth need rotary_base or rotary_frequencies");
    call.require_size("original_context", options_.original_context, kMaxContext);
    call.require(is_rate(static_cast<float>(options_.query_growth)), "query_growth must be 0 or more, not {}",
                 options_.query_growth);
    call.require(!has_long_frequencies() || (options_.long_frequencies.size() == frequencies_.size() &&
                                             std::ranges::all_of(options_.long_frequencies, is_rate)),
                 "long_frequencies must be {} finite numbers, each 0 or more", frequencies_.size());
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
    if (options_.original_context != 0) text += fmt::format(" original_context {}", options_.original_context);
    for (const double radians : options_.long_frequencies) text += ' ' + detail(radians);
    if (options_.query_growth != 0) text += " query_growth " + detail(options_.query_growth);
    return text;
  }

  /// All that decides the keys and values that it keeps. A layer that shares another's writes the same ones again.
  [[nodiscard]] std::string cached_contents(const Step& step) const {
    return fmt::format("{} {} {} {} {}", std::span(step.inputs).last(is_combined_ ? 1 : 2), details(), frequencies_,
                       options_.rotary_scale, options_.qk_norm ? step.scope : "");
  }

  [[nodiscard]] whelp::Value gain(const Site& site, std::string_view norm, whelp::Value x, double factor) const {
    if (!options_.qk_norm) return {};
    return norm_gain(site.scope / norm, x, head_size_, options_.qk_norm_offset, factor);
  }

  /// Queries or keys, ready to be rotated.
  [[nodiscard]] whelp::Value prepared(const Site& site, std::string_view norm, whelp::Value x, double factor) const {
    if (!options_.qk_norm) return times(x, factor);
    const whelp::Value rows = reshape(x, {x.type().elements() / head_size_, head_size_});
    return reshape(rms_norm(rows, gain(site, norm, rows, factor), options_.qk_norm_epsilon), x.type().shape);
  }

  /// As op::Attention takes it.
  [[nodiscard]] whelp::Value qkv(const Site& site) const {
    const Pass& pass = site.pass();
    if (is_combined_ && !transforms()) return site[0];
    const bool is_whole = is_combined_ && site.columns(0).is_whole();
    const bool takes_one_kernel = options_.qk_norm ? is_whole || !is_combined_ : is_whole && query_factor() == 1;
    if (pass.stacked && takes_one_kernel) {
      const whelp::Value all = is_combined_ ? site[0] : whelp::concat(std::array{site[0], site[1], site[2]});
      const whelp::Value query_weight = gain(site, "q_norm", all, query_factor());
      const whelp::Value key_weight = gain(site, "k_norm", all, 1);
      return qk_rotary({rope(), heads(), kv_heads(), options_.qk_norm ? options_.qk_norm_epsilon : 0}, all,
                       pass.positions, query_weight, key_weight, lengths(pass));
    }
    const int64_t kv_width = kv_heads() * head_size_;
    const std::vector<whelp::Value> parts = is_combined_
                                                ? site.columns(0).split({heads() * head_size_, kv_width, kv_width})
                                                : std::vector{site[0], site[1], site[2]};
    const whelp::Value queries = prepared(site, "q_norm", parts[0], query_factor());
    const whelp::Value keys = prepared(site, "k_norm", parts[1], 1);
    return rotary(rope(), queries, keys, parts[2], pass.positions, lengths(pass));
  }

  [[nodiscard]] whelp::Value attend(const Site& site) const {
    const whelp::Value all = qkv(site);
    const int group = heads() / kv_heads();
    if (site.pass().taps != nullptr) {
      site.pass().taps->push_back(
          {.heads = heads(), .group = group, .qkv = all, .window = window(), .scope = site.scope.name()});
    }
    return self_attention(whelp::Scope(site.pass()) / cache_, all, {heads(), options_.dropout, group, window()});
  }

  AttentionOptions options_;
  bool is_combined_ = false;
  int64_t head_size_ = 0;
  std::vector<double> frequencies_;
  std::string cache_;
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
