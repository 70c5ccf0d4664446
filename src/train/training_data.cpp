#include "train/training_data.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "data/batches.h"
#include "data/corpus.h"
#include "formats/messages.h"

namespace whelp {
namespace {

std::string vocabulary_fingerprint(const Tokenizer& tokenizer) {
  TokenArray spelling;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    for (const char byte : tokenizer.bytes(id)) spelling.push_back(static_cast<uint8_t>(byte));
  }
  return fingerprint(spelling.span());
}

/// Whether `path` is `place` or lies below it.
bool is_within(const std::filesystem::path& path, const std::filesystem::path& place) {
  std::error_code ignored;
  const std::filesystem::path inner = std::filesystem::canonical(path, ignored);
  const std::filesystem::path outer = std::filesystem::canonical(place, ignored);
  return !outer.empty() && std::ranges::mismatch(inner, outer).in2 == outer.end();
}

}  // namespace

TrainingData::TrainingData(std::span<const std::filesystem::path> paths, const Settings& settings,
                           const std::filesystem::path& out, const Tokenizer* given, const NoticeCallback& on_notice,
                           DataOptions /*options*/)
    : tokenizer_(given) {
  const bool bytes = settings.tokenizer == "byte";
  const std::optional<double> share = validation_share(settings.val);
  const std::filesystem::path val = settings.val;

  CorpusOptions options{.text = {settings.encoding, settings.raw}, .any_bytes = bytes, .excluded = {out}};
  Corpus separate;
  if (!share) {
    separate = read_corpus({&val, 1}, options, on_notice);
    options.excluded.push_back(val);
    if (const auto both = std::ranges::find_if(paths, [&](const auto& path) { return is_within(path, val); });
        both != paths.end()) {
      notify(on_notice, "{} is both trained and validated on, so the validation loss will be too low",
             quote_path(*both));
    }
  }
  const Corpus corpus = read_corpus(paths, options, on_notice);

  if (given == nullptr) {
    own_tokenizer_ =
        bytes ? byte_tokenizer() : character_tokenizer(std::array<std::string_view, 2>{corpus.text, separate.text});
    tokenizer_ = own_tokenizer_.get();
  }
  tokens_ = tokenize(corpus, *tokenizer_);
  if (!share) separate_tokens_ = tokenize(separate, *tokenizer_);
  split_ = share ? split_tokens(tokens_.span(), *share) : Split{tokens_.span(), separate_tokens_.span()};
  fingerprint_ = fmt::format("{}-{}-{}", whelp::fingerprint(split_.training), whelp::fingerprint(split_.validation),
                             vocabulary_fingerprint(*tokenizer_));
}

DataSet TrainingData::arrange(const Layout& layout, const NoticeCallback& /*on_notice*/) const {
  check_split(split_, layout.context);
  const int64_t held_out = split_.validation.size();
  const int64_t used = layout.validation_tokens == 0 ? held_out : std::min(held_out, layout.validation_tokens + 1);
  return {windows_of(split_.training, layout.context), windows_of(split_.validation.subspan(0, used), layout.context),
          held_out};
}

}  // namespace whelp
