#include "data/corpus/corpus.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "data/files/text_reader.h"
#include "io/parquet.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

constexpr size_t kBlockBytes = 4 << 20;

Corpus::Kind kind_of(const Input& input) {
  if (input.format == DataFormat::kText) return Corpus::Kind::kText;
  return input.format == DataFormat::kTokens ? Corpus::Kind::kTokens : Corpus::Kind::kRows;
}

std::string_view described(const Input& input) {
  constexpr std::array<std::string_view, 3> kNames{"plain text", "rows", "tokens"};
  return kNames[static_cast<size_t>(kind_of(input))];
}

void check_one_kind(const std::vector<Input>& inputs) {
  for (const Input& input : inputs) {
    if (kind_of(input) == kind_of(inputs[0])) continue;
    refuse("{} holds {}, but {} holds {}; name the files of one kind, or give {} to read all as plain text",
           inputs[0].name, described(inputs[0]), input.name, described(input), option("format", "text"));
  }
}

}  // namespace

Corpus::Corpus(std::span<const fs::path> paths, DataOptions options, bool any_bytes, const NoticeCallback& on_notice,
               DataUse use)
    : options_(std::move(options)), any_bytes_(any_bytes) {
  if (paths.empty()) refuse("no data was given: name {}", data_sources());
  if (std::ranges::count(paths, fs::path("-")) > 1) refuse("standard input (-) can be read only once");
  name_ = paths[0] == "-" ? "standard input" : quote_path(paths[0]);
  if (paths.size() > 1) name_ += " or the rest of the data";
  InputLister lister(options_, use, on_notice);
  for (const fs::path& path : paths) lister.add(path);
  ListedInputs listed = std::move(lister).finish();
  inputs_ = std::move(listed.used);
  held_out_ = std::move(listed.held_out);
  unsplit_ = std::move(listed.unsplit);
  check_one_kind(inputs_);
  check_one_kind(held_out_);
}

Corpus::Corpus(const Corpus& whole, std::vector<Input> part)
    : options_(whole.options_),
      any_bytes_(whole.any_bytes_),
      inputs_(std::move(part)),
      name_("the held-out split of " + whole.name_) {}

std::optional<Corpus> Corpus::held_out() const {
  if (held_out_.empty()) return std::nullopt;
  return Corpus(*this, held_out_);
}

Corpus Corpus::unsplit() const {
  Corpus all = *this;
  all.inputs_ = unsplit_;
  return all;
}

Corpus::Kind Corpus::kind() const { return inputs_.empty() ? Kind::kText : kind_of(inputs_[0]); }

bool Corpus::is_taken_as_bytes(const Input& input) const {
  if (!any_bytes_ || !options_.text.encoding.empty()) return false;
  if (options_.text.raw) return true;
  try {
    TextReader reader(input, options_.text, kBlockBytes);
    for (std::string text; reader.next(text);) options_.stop_if_cancelled();
    return false;
  } catch (const InputError&) {
    return true;
  }
}

void Corpus::read_text(const TextCallback& on_text, Notes& notes) const {
  const Input* last = nullptr;
  bool needs_line_end = false;
  const auto pass_on = [&](const Input& input, std::string_view block) {
    options_.stop_if_cancelled();
    if (block.empty()) return;
    if (needs_line_end && last != &input) on_text(*last, "\n");
    on_text(input, block);
    last = &input;
    needs_line_end = !options_.text.raw && block.back() != '\n';
  };

  std::string block;
  for (const Input& input : inputs_) {
    if (!is_taken_as_bytes(input)) {
      TextReader reader(input, options_.text, kBlockBytes);
      while (reader.next(block)) pass_on(input, block);
      reader.report(notes);
      continue;
    }
    ByteReader reader(input);
    for (bool more = true; more; pass_on(input, block)) {
      block.clear();
      more = reader.append_to(block, kBlockBytes);
    }
    if (!options_.text.raw) {
      notes.add(input.name, phrase("not UTF-8 text, so taken as bytes ({} would convert it)", option("encoding")));
    }
  }
  if (last == nullptr) refuse("there is no text in {}: it has 0 tokens", name_);
}

void Corpus::read_parquet_records(const Input& input, const RecordCallback& on_record) const {
  int64_t rows = 0;
  size_t bytes = 0;
  read_parquet({input.name, input.path, input.held, kMaxRowBytes}, [&](std::string json) {
    const size_t before = std::exchange(bytes, bytes + json.size());
    if (before == 0 || bytes / kBlockBytes > before / kBlockBytes) options_.stop_if_cancelled();
    on_record({&input, ++rows, std::move(json)});
  });
}

void Corpus::read_records(const RecordCallback& on_record, Notes& notes) const {
  std::string text;
  for (const Input& input : inputs_) {
    if (input.format == DataFormat::kParquet) {
      read_parquet_records(input, on_record);
      continue;
    }
    const auto splitter = input.format == DataFormat::kJson ? json_splitter(input, on_record)
                                                            : table_splitter(input, on_record, notes, options_);
    TextReader reader(input, {options_.text.encoding}, kBlockBytes);
    while (reader.next(text)) {
      options_.stop_if_cancelled();
      splitter->push(text);
    }
    splitter->finish();
    reader.report(notes);
  }
}

}  // namespace whelp
