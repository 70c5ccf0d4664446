#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "whelp/error.h"
#include "whelp/options.h"

namespace whelp {

struct GenerateOptions {
  /// UTF-8. An empty one starts a new line.
  std::string prompt;
  int64_t max_tokens = 500;
  /// 0 always takes the likeliest token.
  double temperature = 0.8;
  /// Draws among this many of the likeliest tokens; 0 means all.
  int64_t top_k = 0;
  /// Draws among the fewest tokens whose probabilities add up to this.
  double top_p = 1;
  uint64_t seed = 0;
  /// The text ends just before the first of these that it holds.
  std::vector<std::string> stop;
  /// The prompt is a user's message, which the model's chat template wraps, and the result is the answer.
  bool chat = false;
  /// With `chat`, a system message in place of the template's own.
  std::optional<std::string> system;
  /// Text that spells a special token stays text, as it always does in a chat's messages.
  bool split_special_tokens = false;

  // The rest are for a recurrent model, such as BDH. Any other refuses them.

  /// The form of the state: "f32", which empty means too, or "int8".
  std::string state;
  /// Reads the rows of every neuron, and not only of those that fire. It is slower, and serves as a check.
  bool dense = false;
  /// Past the model's context, the state starts again from the latest tokens.
  bool restart = true;
};

/// Called after each token with the text that has become certain: whole UTF-8 characters, perhaps none. Generation ends
/// when it returns false.
using TextCallback = std::function<bool(std::string_view)>;

struct Generation {
  /// The continuation alone, as valid UTF-8.
  std::string text;
  /// Every token that was drawn, an end token and those of a stop string too.
  std::vector<int32_t> ids;
  double tokens_per_s = 0;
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
};

struct Evaluation {
  /// Nats a token.
  double loss = 0;
  /// How many were scored: all of a text but the first, or the answers of rows.
  int64_t tokens = 0;
  double bits_per_byte = 0;
  /// Of one sequence's recurrent state; 0 if none was carried.
  int64_t state_bytes = 0;
};

/// A trained model on a device, for one thread at a time. Its calls throw InputError and Error.
class Model {
 public:
  /// Opens a Hugging Face folder, a PEFT adapter's folder, a packed model's file, or a name on the hub, which is
  /// downloaded if need be. `on_notice` serves later calls too.
  explicit Model(const std::filesystem::path& path, const DeviceChoice& device = {}, NoticeCallback on_notice = {});
  Model(Model&&) noexcept;
  Model& operator=(Model&&) noexcept;
  ~Model();

  Generation generate(const GenerateOptions& options, const TextCallback& on_text = {});

  /// Scores a text in consecutive windows, or rows one by one.
  Evaluation eval(const EvalOptions& options);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace whelp
