#include "train/run/v1_migration.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "data/batches/split.h"
#include "data/corpus/former_rows.h"
#include "data/tokens/fingerprint.h"
#include "data/tokens/preparation.h"
#include "io/files.h"
#include "io/messages.h"
#include "text/chat/template.h"
#include "train/config/resolve.h"
#include "train/run/fine_tuning.h"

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

bool is_same_file(const fs::path& one, const fs::path& other) {
  std::error_code ignored;
  return fs::equivalent(one, other, ignored);
}

std::string data_part(const std::string& fingerprint) {
  return fingerprint.substr(0, std::min(fingerprint.find(kBaseMark), fingerprint.find(kDefinitionMark)));
}

/// When the run in this folder last started, if its records say so. Copying them does not make that later.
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

/// Null if the data still gives the same one.
std::unique_ptr<Tokenizer> stored_tokenizer(const SettingsFile& stored, const fs::path& folder,
                                            std::span<const fs::path> data) {
  const bool has_rows = stored.fingerprint.find('.') != std::string::npos;
  // Some of a folder's files, from which the tokenizer was learned, may now be left out.
  const bool has_folder = std::ranges::any_of(data, [](const fs::path& path) {
    std::error_code ignored;
    return fs::is_directory(path, ignored);
  });
  if (!(has_rows || has_folder) || !fs::exists(folder / "tokenizer.json")) return nullptr;
  std::unique_ptr<Tokenizer> tokenizer = load_tokenizer(folder);
  forget_chat_template(*tokenizer);
  return tokenizer;
}

}  // namespace

bool V1Migration::is_needed(const SettingsFile& stored) {
  return stored.version == 1 || !stored.former_fingerprint.empty();
}

V1Migration::V1Migration(SettingsFile& stored, const RunFolder& folder, std::span<const fs::path> data,
                         const std::string& val, BaseModel* base)
    : stored_(stored),
      chat_template_(default_chat_template()),
      tokenizer_(base == nullptr ? stored_tokenizer(stored, folder.path(), data) : nullptr) {
  if (stored.version > 1) return;
  const Settings settings = settings_from(stored.values);
  const bool has_same_val = settings.val == val || is_same_file(settings.val, val);
  if (has_same_val && std::ranges::equal(data, stored.data, is_same_file)) read_at_ = last_start_of(folder.path());
  // That version wrote down the default share as if it had been chosen.
  if (settings.val == Settings{}.val) stored.values.erase("val");

  if (base == nullptr) return;
  chat_template_ = base->tokenizer().chat_template().value_or(chat_template_);
  // Nor did it note that the template in the run's folder is whelp's plain one.
  const bool base_is_from_folder = settings.lora == 0 && folder.has_checkpoints();
  if (base_is_from_folder && chat_template_ == default_chat_template()) forget_chat_template(base->tokenizer());
}

void V1Migration::adapt(DataSource& source) {
  if (tokenizer_) source.tokenizer = tokenizer_.get();
  source.v1_fingerprint = stored_.fingerprint;
  if (stored_.version > 1) return;
  source.on_read = [this](const TrainingData& data, const ReadCorpora& corpora) {
    reads_differently_ = data.fingerprint() != data_part(stored_.fingerprint) && began_with(data, corpora);
  };
}

bool V1Migration::began_with(const TrainingData& data, const ReadCorpora& corpora) const {
  // Its parts are the training data's, the validation data's and the vocabulary's. The first two start with the
  // tokens'.
  const std::string former = data_part(stored_.fingerprint);
  if (!former.ends_with(data.fingerprint().substr(data.fingerprint().rfind('-') + 1))) return false;
  const auto is_same = [&](const Corpus& corpus, std::string_view part) {
    if (read_at_ && is_unchanged_since(corpus, *read_at_)) return true;
    if (corpus.kind() != Corpus::Kind::kRows) {
      const std::optional<std::string> start = text_fingerprint(corpus.unsplit(), corpora.share, data.tokenizer());
      return start && part.starts_with(*start);
    }
    const std::optional<TokenArray> tokens = former_tokens(corpus.unsplit(), data.tokenizer(), chat_template_);
    return tokens && part.starts_with(fingerprint(tokens->span()));
  };
  return is_same(corpora.training, former) &&
         (corpora.validation == nullptr || is_same(*corpora.validation, former.substr(former.find('-') + 1)));
}

std::string V1Migration::migrate(RunSpec& spec, const TrainingData& data, const NoticeCallback& on_notice) const {
  std::string expected = stored_.fingerprint;
  const bool keeps_former_choices = tokenizer_ || data.row_split() == RowSplit::by_position;
  const bool stays_needed = reads_differently_ || (stored_.version == 1 && keeps_former_choices);
  spec.former_fingerprint = stays_needed ? expected : stored_.former_fingerprint;
  if (!reads_differently_) return expected;
  expected.replace(0, data_part(expected).size(), data.fingerprint());
  if (spec.fingerprint == expected) {
    notify(on_notice,
           "the run's rows are now read or split differently than when it began: it goes on with the right reading, "
           "and its best validation loss starts afresh. Rows that are now held out may have been trained on");
  }
  return expected;
}

void V1Migration::refit_context(Settings& settings, const TrainingData& data, int64_t positions,
                                const NoticeCallback& on_notice) const {
  const std::string tokens = data.fingerprint().substr(0, data.fingerprint().find('.'));
  if (!reads_differently_ || !data.has_rows() || stored_.fingerprint.starts_with(tokens)) return;
  Settings fitted = settings;
  fitted.context = std::min(positions, kLongestTuningContext);
  tune_context(fitted, {}, data);
  if (fitted.context <= settings.context) return;
  notify(on_notice, "the context grows from {} to {}, to hold the rows as they are read now", settings.context,
         fitted.context);
  settings.context = fitted.context;
}

void V1Migration::keep_length(RunSpec& spec) const {
  if (spec.former_fingerprint.empty()) return;
  spec.settings.steps = std::max(spec.settings.steps, settings_from(stored_.values).steps);
}

}  // namespace whelp
