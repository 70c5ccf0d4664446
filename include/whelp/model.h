#pragma once

#include <cmath>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "whelp/array.h"
#include "whelp/divergence.h"
#include "whelp/error.h"
#include "whelp/generation.h"
#include "whelp/options.h"
#include "whelp/trace.h"

namespace whelp {

class Definition;

/// Asked often during a long call, on the caller's thread. Once it says yes, the call throws an Error. It may be empty,
/// and must not throw.
using StopCallback = std::function<bool()>;

/// How a model is held on its device.
struct ModelOptions {
  /// "int8", or blocks such as "q4_k_m", rounds the matrices as they are loaded. Empty keeps floats in the precision's
  /// type, a GGUF file's blocks, and those that an adapter was trained on.
  std::string quant;
  /// The generations that run together, up to kMostSequences. Others wait for a place.
  int64_t batch_size = 1;
  /// The most tokens that a generation sees at once. 0 means the model's context, with a cache that grows on demand.
  int64_t context = 0;
  /// For a model with an architecture of the caller's own: see whelp/definition.h.
  std::shared_ptr<const Definition> definition;

  // These two are for a recurrent model, such as BDH. Any other refuses them.

  /// The form of the state in generation: "f32", which empty means too, or "int8".
  std::string state;
  /// Reads the rows of every neuron, and not only of those that fire. It is slower, and serves as a check.
  bool dense = false;

  /// For a download, whose next attempt keeps what had arrived. The model does not hold on to it.
  StopCallback should_stop;

  static constexpr int64_t kMostSequences = 64;
};

struct ModelInfo {
  /// The model_type of its config.json.
  std::string architecture;
  /// As people write it: "GPT-2" or "Qwen3".
  std::string family;
  int64_t parameters = 0;
  int64_t vocabulary = 0;
  /// The model's own, or ModelOptions::context.
  int64_t context = 0;
  /// As trace() counts them.
  int layers = 0;
  /// Those that trace() takes. The others are recurrent.
  std::vector<int> attention_layers;
  /// Its traces show neurons firing.
  bool has_neurons = false;
  /// It has a chat template, or an EOS token with which whelp's plain one works.
  bool can_chat = false;
  /// Its folder or file.
  std::filesystem::path path;
  /// As they were chosen, such as "cuda:0" and "bf16".
  std::string device;
  std::string precision;
  SamplingDefaults sampling;
};

struct EvalOptions {
  /// Files, folders, or "-" for standard input.
  std::vector<std::filesystem::path> data;
  TextOptions text;
  /// Tokens in each window; 0 means the model's context, up to 2,048.
  int64_t context = 0;
  /// Windows that are scored at once; 0 picks a number that fits.
  int64_t batch_size = 0;
  /// With "f32" or "int8", a recurrent model scores each window in chunks and carries a state of that form between
  /// them. `context` may then exceed the model's.
  std::string state;
  /// Tokens in each chunk; 0 means 64.
  int64_t chunk = 0;
  /// Of the files: "text", "json", "csv", "tsv" or "tokens". "auto" goes by their names.
  std::string format = "auto";
  /// Text that spells a special token stays text.
  bool split_special_tokens = false;
  StopCallback should_stop;
  /// As the training settings of the same names. Each may be empty.
  std::string columns;
  std::string system;
  std::string chat_template;
  /// A model with the same vocabulary to compare with, named as for Model. It joins this one on its device.
  std::filesystem::path against;
};

struct Evaluation {
  /// Nats a token.
  double loss = 0;
  /// How many were scored: all of a text but the first, or the answers of rows.
  int64_t tokens = 0;
  double bits_per_byte = 0;
  /// Of one sequence's recurrent state; 0 if none was carried.
  int64_t state_bytes = 0;
  /// From EvalOptions::against.
  std::optional<Divergence> divergence;

  [[nodiscard]] double perplexity() const { return std::exp(loss); }
};

struct TokenOptions {
  /// Text that spells a special token stays text.
  bool split_special_tokens = false;
  /// Leaves out the tokens that the tokenizer puts before and after a text, such as Llama's first one.
  bool bare = false;
};

/// A trained model on a device. Any number of threads may call it at once, and their generations join one running
/// batch. Its calls throw InputError and Error.
class Model {
 public:
  /// Opens a Hugging Face folder, a PEFT adapter's folder, a GGUF or packed file, or a name on the hub, which is
  /// downloaded if need be. `on_notice` serves later calls too, on their threads.
  explicit Model(const std::filesystem::path& path, const DeviceChoice& device = {}, const ModelOptions& options = {},
                 NoticeCallback on_notice = {});
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  [[nodiscard]] const ModelInfo& info() const;

  [[nodiscard]] std::vector<int32_t> tokenize(std::string_view text, const TokenOptions& options = {}) const;
  /// Valid UTF-8, with U+FFFD for a part of a character. Special tokens come out as they are spelled.
  [[nodiscard]] std::string detokenize(const std::vector<int32_t>& ids) const;

  /// The tokens of the prompt. It refuses whatever stream() would.
  [[nodiscard]] std::vector<int32_t> encode(const GenerateOptions& options) const;

  /// Starts a generation, and returns at once. A prompt that begins as an earlier text of the same cache_salt did
  /// reuses that text's KV cache. The stream keeps the model alive.
  GenerationStream stream(const GenerateOptions& options);
  /// A whole stream.
  Generation generate(const GenerateOptions& options, const TextCallback& on_text = {});

  /// [ids, ModelInfo::vocabulary]: row i scores the token that follows ids[i]. It refuses more tokens than the context.
  std::vector<float> logits(const std::vector<int32_t>& ids, const StopCallback& should_stop = {});

  /// For each sequence of n ids, n − 1 natural logarithms: entry i is of the probability of ids[i + 1] after those
  /// before it. The sequences run in batches, and no logits leave the device. Each has from 1 token to the context.
  std::vector<std::vector<float>> logprobs(const std::vector<std::vector<int32_t>>& sequences,
                                           const StopCallback& should_stop = {});

  /// Hugging Face's names, in the model's order. An adapter adds its lora_A and lora_B, which are not merged.
  [[nodiscard]] std::vector<std::string> weight_names() const;
  /// With the shape and the values that the model's files have, whatever the device rounds them to.
  [[nodiscard]] Array weight(std::string_view name) const;

  /// Those of Hugging Face's modules whose outputs they are, such as "model.layers.0.mlp", in the model's order.
  [[nodiscard]] std::vector<std::string> activation_names() const;
  /// [ids, width] for each name, from one forward pass. It refuses more tokens than the context.
  std::map<std::string, Array> activations(const std::vector<int32_t>& ids, const std::vector<std::string>& names,
                                           const StopCallback& should_stop = {});

  /// Layers count from 0. It refuses more tokens than the context or Trace::kMostTokens.
  Trace trace(const std::vector<int32_t>& ids, int layer, const StopCallback& should_stop = {});

  /// Scores a text in consecutive windows, or rows one by one.
  Evaluation eval(const EvalOptions& options);

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace whelp
