#include "train/training_data.h"

#include <fmt/format.h>

#include <array>

#include "data/corpus.h"

namespace whelp {
namespace {

std::string vocabulary_fingerprint(const Tokenizer& tokenizer) {
  TokenArray spelling;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    for (const char byte : tokenizer.bytes(id)) spelling.push_back(static_cast<uint8_t>(byte));
  }
  return fingerprint(spelling.span());
}

}  // namespace

TrainingData::TrainingData(std::span<const std::filesystem::path> paths, const Settings& settings,
                           const std::filesystem::path& out, const NoticeCallback& on_notice) {
  const bool bytes = settings.tokenizer == "byte";
  const std::optional<double> share = validation_share(settings.val);
  const std::filesystem::path val = settings.val;

  CorpusOptions options{.text = {settings.encoding, settings.raw}, .any_bytes = bytes, .excluded = {out}};
  Corpus separate;
  if (!share) {
    separate = read_corpus({&val, 1}, options, on_notice);
    options.excluded.push_back(val);
  }
  const Corpus corpus = read_corpus(paths, options, on_notice);

  tokenizer_ =
      bytes ? byte_tokenizer() : character_tokenizer(std::array<std::string_view, 2>{corpus.text, separate.text});
  tokens_ = tokenize(corpus, *tokenizer_);
  if (!share) separate_tokens_ = tokenize(separate, *tokenizer_);
  split_ = share ? split_tokens(tokens_.span(), *share) : Split{tokens_.span(), separate_tokens_.span()};
  fingerprint_ = fmt::format("{}-{}-{}", whelp::fingerprint(split_.training), whelp::fingerprint(split_.validation),
                             vocabulary_fingerprint(*tokenizer_));
}

}  // namespace whelp
