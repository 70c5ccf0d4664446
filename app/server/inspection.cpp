#include "server/inspection.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <span>

namespace whelp::app {
namespace {

using nlohmann::json;

constexpr int64_t kMostScoredTokens = 4096;
/// A text is tokenized whole, to say how much of it is shown.
constexpr int64_t kMostTextTokens = 65'536;
constexpr int kAlternatives = 5;
/// The most cells along a side of a head's preview.
constexpr int64_t kPreviewSide = 32;
constexpr int64_t kShownNeurons = 32;

/// To six digits, which halves a reply.
double rounded(double value) {
  if (value == 0 || !std::isfinite(value)) return value;
  const double scale = std::pow(10, 5 - std::floor(std::log10(std::abs(value))));
  return std::round(value * scale) / scale;
}

json rounded(std::span<const float> values) {
  json array = json::array();
  for (const float value : values) array.push_back(rounded(value));
  return array;
}

/// As numbers, since a token may be only part of a character.
json byte_array(std::string_view bytes) { return std::vector<uint8_t>(bytes.begin(), bytes.end()); }

std::vector<int32_t> encode_text(const Model& model, const json& request) {
  const auto text = request.find("text");
  if (text == request.end() || !text->is_string() || text->get_ref<const std::string&>().empty()) {
    throw InputError("\"text\" must be a string that is not empty");
  }
  try {
    return model.encode({.prompt = text->get<std::string>(), .max_tokens = 0, .max_prompt_tokens = kMostTextTokens});
  } catch (const ContextExceeded&) {
    throw InputError(fmt::format("\"text\" takes more than {} tokens; shorten it", kMostTextTokens));
  }
}

/// It is 0 if the request leaves it out.
int index_below(int count, const json& request, const char* key) {
  const auto index = request.find(key);
  if (index == request.end()) return 0;
  if (!index->is_number_integer() || index->get<int64_t>() < 0 || index->get<int64_t>() >= count) {
    throw InputError(fmt::format("\"{}\" must be a whole number from 0 to {}", key, count - 1));
  }
  return index->get<int>();
}

/// Only what the model sets.
json describe(const SamplingDefaults& sampling) {
  json settings = json::object();
  if (sampling.top_k) settings["top_k"] = *sampling.top_k;
  for (const auto& [name, value] : {std::pair{"temperature", sampling.temperature},
                                    {"top_p", sampling.top_p},
                                    {"min_p", sampling.min_p},
                                    {"repetition_penalty", sampling.repetition_penalty}}) {
    if (value) settings[name] = *value;
  }
  return settings;
}

json describe(const TokenScore& token) {
  return {{"id", token.id}, {"bytes", byte_array(token.bytes)}, {"logprob", rounded(token.log_probability)}};
}

/// A token's scores for itself and those before it.
std::span<const float> attention_row(const Trace& trace, int head, int64_t token) {
  const int64_t tokens = std::ssize(trace.tokens);
  return std::span(trace.attention).subspan((head * tokens + token) * tokens, token + 1);
}

/// A head's map in few cells. Each keeps its strongest score, so that thin lines survive.
json preview(const Trace& trace, int head) {
  const int64_t tokens = std::ssize(trace.tokens);
  const int64_t side = std::min(tokens, kPreviewSide);
  std::vector<float> cells(side * side);
  for (int64_t t = 0; t < tokens; ++t) {
    const auto row = attention_row(trace, head, t);
    for (int64_t s = 0; s <= t; ++s) {
      float& cell = cells[t * side / tokens * side + s * side / tokens];
      if (std::abs(row[s]) > std::abs(cell)) cell = row[s];
    }
  }
  json rows = json::array();
  for (int64_t row = 0; row < side; ++row) rows.push_back(rounded(std::span(cells).subspan(row * side, row + 1)));
  return rows;
}

/// How strongly each of a head's neurons fires on a token.
std::span<const float> firing_on(const Trace& trace, int head, int64_t token) {
  return std::span(trace.firing).subspan((token * trace.heads + head) * trace.neurons, trace.neurons);
}

/// The neurons whose firing varies most over the text, which are those that tell its tokens apart.
std::vector<int64_t> telling_neurons(const Trace& trace, int head) {
  const int64_t tokens = std::ssize(trace.tokens);
  std::vector<double> sums(trace.neurons);
  std::vector<double> squares(trace.neurons);
  for (int64_t token = 0; token < tokens; ++token) {
    const auto firing = firing_on(trace, head, token);
    for (int64_t neuron = 0; neuron < trace.neurons; ++neuron) {
      const double value = firing[neuron];
      sums[neuron] += value;
      squares[neuron] += value * value;
    }
  }
  std::vector<int64_t> neurons(trace.neurons);
  std::iota(neurons.begin(), neurons.end(), 0);
  std::erase_if(neurons, [&](int64_t neuron) { return sums[neuron] == 0 || !std::isfinite(sums[neuron]); });
  std::ranges::stable_sort(neurons, std::greater{}, [&](int64_t neuron) {
    return squares[neuron] - sums[neuron] * sums[neuron] / static_cast<double>(tokens);
  });
  neurons.resize(std::min(std::ssize(neurons), static_cast<std::ptrdiff_t>(kShownNeurons)));
  return neurons;
}

json describe_firing(const Trace& trace, int head) {
  const int64_t tokens = std::ssize(trace.tokens);
  json counts = json::array();
  for (int64_t token = 0; token < tokens; ++token) {
    counts.push_back(std::ranges::count_if(firing_on(trace, head, token), [](float value) { return value > 0; }));
  }
  json telling = json::array();
  for (const int64_t neuron : telling_neurons(trace, head)) {
    json strengths = json::array();
    for (int64_t token = 0; token < tokens; ++token)
      strengths.push_back(rounded(firing_on(trace, head, token)[neuron]));
    telling.push_back({{"neuron", neuron}, {"strengths", std::move(strengths)}});
  }
  return {{"neurons", trace.neurons}, {"counts", std::move(counts)}, {"telling", std::move(telling)}};
}

}  // namespace

json inspect_model(const Model& model) {
  const ModelInfo& info = model.info();
  std::error_code ignored;
  return {{"architecture", info.architecture},
          {"family", info.family},
          {"parameters", info.parameters},
          {"vocabulary", info.vocabulary},
          {"context", info.context},
          {"layers", info.layers},
          {"attention_layers", info.attention_layers},
          {"can_chat", info.can_chat},
          {"has_neurons", info.has_neurons},
          {"sampling", describe(info.sampling)},
          {"is_run", std::filesystem::is_regular_file(info.path / "metrics.jsonl", ignored)},
          {"device", info.device},
          {"precision", info.precision}};
}

json inspect_surprise(Model& model, const json& request, const std::function<bool()>& has_left) {
  std::vector<int32_t> ids = encode_text(model, request);
  const int64_t total = std::ssize(ids);
  ids.resize(std::min(total, kMostScoredTokens));

  GenerationStream stream = model.stream(
      {.prompt_ids = std::move(ids), .max_tokens = 0, .alternatives = kAlternatives, .score_prompt = true});
  while (stream.next()) {
    if (has_left()) return json::object();
  }
  json tokens = json::array();
  for (const ScoredToken& token : stream.so_far().prompt_scores) {
    json& alternatives = tokens.emplace_back(describe(token))["alternatives"] = json::array();
    for (const TokenScore& alternative : token.alternatives) alternatives.push_back(describe(alternative));
  }
  return {{"total_tokens", total}, {"tokens", std::move(tokens)}};
}

json inspect_layer(Model& model, const json& request, const std::function<bool()>& has_left) {
  std::vector<int32_t> ids = encode_text(model, request);
  const int64_t total = std::ssize(ids);
  ids.resize(std::min({total, model.info().context, Trace::kMostTokens}));
  Trace trace;
  try {
    trace = model.trace(ids, index_below(model.info().layers, request, "layer"), has_left);
  } catch (const Error&) {
    if (has_left()) return json::object();
    throw;
  }
  const int head = index_below(trace.heads, request, "head");

  json reply{{"total_tokens", total}};
  for (int64_t token = 0; token < std::ssize(ids); ++token) {
    reply["tokens"].push_back({{"id", ids[token]}, {"bytes", byte_array(trace.tokens[token])}});
    reply["attention"].push_back(rounded(attention_row(trace, head, token)));
  }
  for (int each = 0; each < trace.heads; ++each) reply["previews"].push_back(preview(trace, each));
  if (trace.neurons > 0) reply["firing"] = describe_firing(trace, head);
  return reply;
}

}  // namespace whelp::app
