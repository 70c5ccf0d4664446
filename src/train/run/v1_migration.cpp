#include "train/run/v1_migration.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "data/batches/split.h"
#include "data/corpus/former_rows.h"
#include "data/tokens/fingerprint.h"
#include "data/tokens/preparation.h"
#include "io/files.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;
using Time = std::chrono::system_clock::time_point;

bool is_unchanged_since(const Corpus& corpus, Time time) {
  return std::ranges::all_of(corpus.inputs(), [&](const Input& input) {
    return !input.path.empty() && !input.copy && change_time(input.path) <= time;
  });
}

/// What the text's part of the fingerprint was. Nothing if the tokenizer cannot spell it.
std::optional<std::string> text_fingerprint(const Corpus& corpus, double share, const Tokenizer& tokenizer) {
  try {
    const Split split = split_tokens(prepare(corpus, tokenizer, {}).tokens, share);
    const auto of = [&](const TokenChain& tokens) {
      return fingerprint(tokens, [&] { corpus.options().stop_if_cancelled(); });
    };
    return of(split.training) + (share > 0 ? '-' + of(split.validation) : "");
  } catch (const InputError&) {
    return std::nullopt;
  }
}

}  // namespace

bool FormerRun::began_with(const Corpus& training, const Corpus* validation, double share,
                           const Tokenizer& tokenizer) const {
  // Each part of the fingerprint starts with that of the tokens.
  const auto is_same = [&](const Corpus& corpus, std::string_view part) {
    if (read_at && is_unchanged_since(corpus, *read_at)) return true;
    if (corpus.kind() != Corpus::Kind::kRows) {
      const std::optional<std::string> start = text_fingerprint(corpus.unsplit(), share, tokenizer);
      return start && part.starts_with(*start);
    }
    const std::optional<TokenArray> tokens = former_tokens(corpus.unsplit(), tokenizer, chat_template);
    return tokens && part.starts_with(whelp::fingerprint(tokens->span()));
  };
  return is_same(training, fingerprint) &&
         (validation == nullptr || is_same(*validation, fingerprint.substr(fingerprint.find('-') + 1)));
}

std::optional<Time> last_start_of(const fs::path& folder) {
  // TensorBoard's file is named for the millisecond in which it was begun.
  constexpr std::string_view kPrefix = "events.out.tfevents.";
  double seconds = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with(kPrefix)) std::from_chars(name.data() + kPrefix.size(), name.data() + name.size(), seconds);
  }
  if (!(seconds > 0 && seconds < 0x1p32)) return std::nullopt;
  return Time(std::chrono::milliseconds(std::llround(seconds * 1000)));
}

}  // namespace whelp
