#include "train/run/training_data.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "data/batches/split.h"
#include "data/corpus/vocabulary.h"
#include "data/tokens/fingerprint.h"
#include "data/tokens/preparation.h"
#include "io/messages.h"
#include "text/chat/template.h"

namespace whelp {
namespace {

std::string vocabulary_fingerprint(const Tokenizer& tokenizer) {
  TokenArray spelling;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    for (const char byte : tokenizer.bytes(id)) spelling.push_back(static_cast<uint8_t>(byte));
  }
  return fingerprint(spelling.span());
}

std::string choice_fingerprint(const std::vector<bool>& chosen) {
  TokenArray marks;
  for (const bool is_chosen : chosen) marks.push_back(is_chosen ? 1 : 0);
  return fingerprint(marks.span());
}

/// Whether `path` is `place` or lies below it.
bool is_within(const std::filesystem::path& path, const std::filesystem::path& place) {
  std::error_code ignored;
  const std::filesystem::path inner = std::filesystem::canonical(path, ignored);
  const std::filesystem::path outer = std::filesystem::canonical(place, ignored);
  return !outer.empty() && std::ranges::mismatch(inner, outer).in2 == outer.end();
}

std::unique_ptr<Tokenizer> make_tokenizer(const std::string& name, const Corpus& corpus,
                                          const std::optional<Corpus>& separate) {
  if (name == "byte") return byte_tokenizer();
  if (name.starts_with(kLearnedPrefix)) return learn_from(corpus, std::stoll(name.substr(kLearnedPrefix.size())));
  std::vector<const Corpus*> corpora{&corpus};
  if (separate) corpora.push_back(&*separate);
  return characters_of(corpora);
}

/// Reads the rows again if they have prompts, and tells only what is new.
void template_bare_prompts(Corpus& corpus, Prepared& rows, const Tokenizer& tokenizer,
                           const NoticeCallback& on_notice) {
  if (!rows.has_bare_prompts) return;
  corpus.use_template(default_chat_template());
  const Prepared bare = std::exchange(rows, prepare(corpus, tokenizer, {}));
  for (const Phrase& line : rows.notices) {
    if (std::ranges::count(bare.notices, line) == 0) notify(on_notice, "{}", line);
  }
}

DataOptions data_options(const Settings& settings) {
  DataOptions options{.text = {settings.encoding, settings.raw},
                      .format = settings.format,
                      .special_tokens = !settings.split_special_tokens,
                      .rows = row_options(settings.columns, settings.system, settings.chat_template)};
  options.rows.date = settings.template_date;
  return options;
}

}  // namespace

TrainingData::TrainingData(const DataSource& source, const Settings& settings, const NoticeCallback& on_notice,
                           const std::function<bool()>& cancelled)
    : tokenizer_(source.tokenizer) {
  const bool any_bytes = tokenizer_ != nullptr ? tokenizer_->takes_any_bytes() : settings.tokenizer == "byte";
  const std::optional<double> share = validation_share(settings.val);
  const std::filesystem::path val = settings.val;

  DataOptions options = data_options(settings);
  options.excluded = {source.out};
  options.cancelled = cancelled;
  std::optional<Corpus> separate;
  if (share) {
    share_ = *share;
  } else {
    separate.emplace(std::span(&val, 1), options, any_bytes, on_notice, DataUse::kScoring);
    options.excluded.push_back(val);
  }
  Corpus corpus(source.paths, options, any_bytes, on_notice);
  if (share && !source.val_is_chosen) {
    separate = corpus.held_out();
    uses_own_split_ = separate.has_value();
  } else if (!share && corpus.kind() != Corpus::Kind::kRows) {
    const auto both = std::ranges::find_if(source.paths, [&](const auto& path) { return is_within(path, val); });
    if (both != source.paths.end()) {
      notify(on_notice, "{} is both trained and validated on, so the validation loss will be too low",
             quote_path(*both));
    }
  }

  if (tokenizer_ == nullptr) {
    own_tokenizer_ = make_tokenizer(settings.tokenizer, corpus, separate);
    tokenizer_ = own_tokenizer_.get();
  }
  if (options.rows.chat_template) {
    TokenizerInfo info = tokenizer_->info();
    info.chat_template = options.rows.chat_template;
    tokenizer_->set_info(std::move(info));
  }
  if (separate) separate_ = prepare(*separate, *tokenizer_, on_notice);
  data_ = prepare(corpus, *tokenizer_, on_notice);
  if (has_chats() && !tokenizer_->chat_template()) {
    // The model gets the plain template, and will be asked through it.
    if (separate) template_bare_prompts(*separate, *separate_, *tokenizer_, on_notice);
    template_bare_prompts(corpus, data_, *tokenizer_, on_notice);
  }
  take_fingerprint(options, source.v1_fingerprint);
  if (source.on_read) source.on_read(*this, {corpus, separate && !share ? &*separate : nullptr, share_});
}

void TrainingData::take_fingerprint(const DataOptions& options, const std::string& v1_fingerprint) {
  const auto of_text = [&](const TokenChain& tokens) {
    return whelp::fingerprint(tokens, [&] { options.stop_if_cancelled(); });
  };
  const auto of_all = [&](const Prepared& data) {
    return of_text(data.tokens) + (data.has_rows() ? '.' + rows_fingerprint(data) : "");
  };
  if (separate_) {
    fingerprint_ = fmt::format("{}-{}", of_all(data_), of_all(*separate_));
    const std::vector<bool> copied = copied_rows(separate_->row_hashes, data_.row_hashes);
    if (std::ranges::count(copied, true) > 0) fingerprint_ += '.' + choice_fingerprint(copied);
  } else if (data_.has_rows()) {
    fingerprint_ = fmt::format("{}-{}", of_all(data_), share_parts(share_));
    if (share_ > 0 && v1_fingerprint.starts_with(fingerprint_ + '-')) {
      row_split_ = RowSplit::by_position;
    } else if (share_ > 0) {
      fingerprint_ += '.' + choice_fingerprint(held_out_rows(data_.row_hashes, share_));
    }
  } else {
    const Split split = split_tokens(data_.tokens, share_);
    fingerprint_ = fmt::format("{}-{}", of_text(split.training), of_text(split.validation));
  }
  fingerprint_ += '-' + vocabulary_fingerprint(*tokenizer_);
}

int64_t TrainingData::longest_row() const {
  const auto longest_of = [](const Prepared& rows) {
    int64_t longest = 0;
    int64_t start = 0;
    for (const int64_t end : rows.row_ends) longest = std::max(longest, end - std::exchange(start, end));
    return longest;
  };
  return std::max(longest_of(data_), separate_ ? longest_of(*separate_) : 0);
}

int64_t TrainingData::training_tokens() const {
  return separate_ ? data_.tokens.size() : split_tokens(data_.tokens, share_).training.size();
}

std::optional<int64_t> TrainingData::separate_text_tokens() const {
  if (!separate_ || separate_->has_rows()) return std::nullopt;
  return separate_->tokens.size();
}

DataSet TrainingData::arrange(const SequenceLayout& layout, const NoticeCallback& on_notice) const {
  return separate_ ? pair_up(data_, *separate_, layout, on_notice)
                   : hold_out(data_, share_, layout, on_notice, row_split_);
}

void forget_chat_template(Tokenizer& tokenizer) {
  TokenizerInfo info = tokenizer.info();
  info.chat_template.reset();
  tokenizer.set_info(std::move(info));
}

}  // namespace whelp
