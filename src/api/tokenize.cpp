#include <cerrno>
#include <fstream>
#include <iostream>

#include "core/error.h"
#include "core/mentions.h"
#include "data/tokens/fingerprint.h"
#include "hub/hub.h"
#include "io/messages.h"
#include "io/signatures.h"
#include "io/token_file.h"
#include "text/streams.h"
#include "weights/folder_source.h"
#include "whelp/tokenizer.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBlockBytes = 8 << 20;

void check_target(const TokenizeOptions& options) {
  const Phrase name = phrase("{} {}", option("out"), quote_path(options.out));
  std::error_code error;
  if (!options.out.has_filename() || fs::is_directory(options.out, error)) {
    refuse("{} is a folder, but a token file is one file; name the file", name);
  }
  if (options.out.has_parent_path() && !fs::is_directory(options.out.parent_path(), error)) {
    refuse("{} is in a folder that does not exist; create it first", name);
  }
  if (!fs::exists(fs::symlink_status(options.out, error))) return;
  if (!fs::is_regular_file(options.out, error)) refuse("{} is not a regular file; choose another name", name);
  if (fs::equivalent(options.out, options.file, error)) refuse("{} is the text itself; choose another name", name);
  if (!options.force)
    refuse("{} exists already; choose another name, or add {} to replace it", name, option("force", true));
}

/// Reads a file, a pipe or standard input a block at a time.
class BlockReader {
 public:
  explicit BlockReader(const fs::path& path) : name_(path == "-" ? "standard input" : quote_path(path)) {
    if (path == "-") return;
    std::error_code error;
    if (fs::is_directory(path, error)) refuse("{} is a folder; name one file", name_);
    file_.open(path, std::ios::binary);
    if (!file_) refuse("cannot read {}: {}", name_, std::generic_category().message(errno));
  }

  /// Empty at the end.
  std::string_view next() {
    std::istream& stream = file_.is_open() ? file_ : std::cin;
    stream.read(block_.data(), std::ssize(block_));
    if (stream.bad()) refuse("cannot read {} to its end", name_);
    return {block_.data(), static_cast<size_t>(stream.gcount())};
  }

  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  std::string name_;
  std::ifstream file_;
  std::vector<char> block_ = std::vector<char>(kBlockBytes);
};

/// For text that turns out to have no tokens, from its first block.
Phrase remedy_for(std::string_view start) {
  if (const auto format = recognize_format(start)) return phrase("it is {}; {}", format->name, format->remedy);
  if (is_gzip(start)) return "it is compressed, so pipe it in with `gunzip -c` and name - as the file";
  return "tokenize takes the bytes as they are, so convert another encoding to UTF-8 first, as iconv does";
}

}  // namespace

Tokenized tokenize_file(const fs::path& model, const TokenizeOptions& options, const NoticeCallback& on_notice) {
  if (!options.out.empty()) check_target(options);
  BlockReader reader(options.file);
  const std::unique_ptr<Tokenizer> tokenizer =
      load_model_tokenizer(locate_model(model.string(), ModelFiles::tokenizer, {on_notice}));
  std::optional<TokenFileWriter> writer;
  if (!options.out.empty()) writer.emplace(options.out, mark_of(*tokenizer, tokenizer->size()));

  Tokenized result;
  const auto keep = [&](const TokenArray& tokens) {
    const TokenSpan span = tokens.span();
    result.tokens += span.size();
    if (writer) return writer->append(span.bytes(), span.width());
    for (int64_t i = 0; i < span.size(); ++i) result.ids.push_back(span[i]);
  };
  StreamEncoder encoder(
      *tokenizer,
      {.special_tokens = !options.split_special_tokens, .framed = !options.bare, .threads = options.threads});
  std::string_view block = reader.next();
  const Phrase remedy = remedy_for(block.substr(0, 4096));
  if (block.starts_with("\xef\xbb\xbf")) notify(on_notice, "{}: its byte-order mark is tokenized too", reader.name());
  int64_t lost_bytes = 0;
  try {
    for (; !block.empty(); block = reader.next()) {
      lost_bytes += tokenizer->lost_bytes(block);
      keep(encoder.push(block));
    }
    keep(encoder.finish());
  } catch (const UnknownText& unknown) {
    refuse("{}, byte {}: {}; {}", reader.name(), encoder.encoded_bytes() + unknown.offset(), unknown.cause(),
           unknown.cause().ends_with("UTF-8") ? remedy : "remove it, or use a model that was trained on bytes");
  }
  if (lost_bytes > 0) notify(on_notice, "{}: {}", reader.name(), lost_bytes_notice(lost_bytes));
  if (writer) writer->commit();
  return result;
}

}  // namespace whelp
