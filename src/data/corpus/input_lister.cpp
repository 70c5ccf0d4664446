#include "data/corpus/input_lister.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/mentions.h"
#include "data/files/folder_listing.h"
#include "data/files/text_reader.h"
#include "data/rows/records.h"
#include "hub/data_sets.h"
#include "io/ascii.h"
#include "io/signatures.h"
#include "io/token_file.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

/// How much of a file decides whether it is text.
constexpr size_t kSniffedBytes = 8192;

/// One of kDataFormats, or an extension.
std::optional<DataFormat> format_named(std::string_view name) {
  if (name == "text") return DataFormat::kText;
  if (name == "json" || name == "jsonl" || name == "ndjson" || name == "jsonlines") return DataFormat::kJson;
  if (name == "csv" || name == "quoted" || name == "unquoted") return DataFormat::kCsv;
  if (name == "tsv") return DataFormat::kTsv;
  if (name == "parquet") return DataFormat::kParquet;
  if (name == "tokens") return DataFormat::kTokens;
  return std::nullopt;
}

bool holds_rows(DataFormat format) { return format != DataFormat::kText && format != DataFormat::kTokens; }

/// In lower case, with no dot, and under any ".gz" or ".zst".
std::string extension_of(const fs::path& path) {
  fs::path name = lower_case(path.filename().string());
  if (name.extension() == ".gz" || name.extension() == ".zst" || name.extension() == ".zstd") name = name.stem();
  return name.has_extension() ? name.extension().string().substr(1) : "";
}

bool is_named_as_rows(const fs::path& path) {
  return holds_rows(format_named(extension_of(path)).value_or(DataFormat::kText));
}

std::string start_of(const Input& input) {
  std::string start;
  ByteReader(input).append_to(start, kSniffedBytes);
  return start;
}

}  // namespace

InputLister::InputLister(const DataOptions& options, DataUse use, const NoticeCallback& on_notice)
    : options_(options),
      use_(use),
      on_notice_(on_notice),
      decoder_(options.text),
      forced_(format_named(options.format)) {
  if (std::ranges::count(kDataFormats, options.format) == 0) {
    refuse("unknown format {}: {} takes {}", quote(options.format), option("format"), fmt::join(kDataFormats, ", "));
  }
}

void InputLister::add(const fs::path& path) {
  if (is_hub_data(path.string())) return add_from_hub(path.string());
  std::error_code ignored;
  if (path != "-" && fs::is_directory(path, ignored)) return add_folder(path);
  Input input = Input::open(path, options_);
  const std::string start = start_of(input);
  inputs_.used.push_back(identified(std::move(input), path, start));
  inputs_.unsplit.push_back(inputs_.used.back());
}

ListedInputs InputLister::finish() && {
  for (const Phrase& line : notes_.lines()) notify(on_notice_, "{}", line);
  return std::move(inputs_);
}

bool InputLister::reads_rows() const { return forced_ ? holds_rows(*forced_) : !options_.text.raw; }

Input InputLister::identified(Input input, const fs::path& path, std::string_view start) const {
  input.format = format_of(input, path, start);
  const bool is_read = options_.text.raw || (input.format == DataFormat::kParquet && is_parquet(start));
  if (const auto format = is_read ? std::nullopt : recognize_format(start)) {
    refuse("{} is {}, not text; {}", input.name, format->name, format->remedy);
  }
  return input;
}

DataFormat InputLister::format_of(const Input& input, const fs::path& path, std::string_view start) const {
  if (reads_rows() && is_parquet(start)) return DataFormat::kParquet;
  if (forced_) return *forced_;
  if (options_.text.raw) return DataFormat::kText;
  const std::string extension = extension_of(path);
  if (has_token_header(start) || extension == "bin") return DataFormat::kTokens;
  if (!extension.empty()) return format_named(extension).value_or(DataFormat::kText);
  std::string text;
  try {
    TextReader(input, options_.text, kSniffedBytes).next(text);
  } catch (const InputError&) {
    // Reading it will say what is wrong, or take it as bytes.
    text = start;
  }
  if (starts_like_json(text)) return DataFormat::kJson;
  return starts_like_table(text, options_.rows) ? DataFormat::kCsv : DataFormat::kText;
}

bool InputLister::skips(const Input& input, std::string_view start) {
  // A damaged shard is refused, not passed over.
  if (reads_rows() && (is_named_as_rows(input.path) || is_parquet(start))) return false;
  if (const auto format = recognize_format(start)) {
    notes_.add(input.name, fmt::format("skipped as {}; {}", format->name, format->remedy));
    return true;
  }
  const bool is_bin = extension_of(input.path) == "bin";
  bool is_data = !decoder_.looks_binary(start);
  if (forced_ == DataFormat::kTokens) {
    is_data = is_bin || has_token_header(start);
  } else if (!forced_ && !options_.text.raw) {
    is_data = has_token_header(start) || (is_data && !is_bin);
  }
  if (!is_data)
    notes_.add(input.name, forced_ == DataFormat::kTokens ? "skipped as no token file" : "skipped as binary");
  return !is_data;
}

void InputLister::add_folder(const fs::path& folder) {
  const FolderListing listing = list_folder(folder, options_.excluded);
  std::vector<Input> found;
  std::vector<DataFile> files;
  for (const fs::path& path : listing.files) {
    options_.stop_if_cancelled();
    Input input{quote_path(path), path};
    const std::string start = start_of(input);
    if (skips(input, start)) continue;
    input.format = format_of(input, path, start);
    files.push_back({path.lexically_relative(folder), input.format == DataFormat::kText});
    found.push_back(std::move(input));
  }

  std::vector<std::string> skipped;
  if (listing.hidden > 0) skipped.push_back(fmt::format("{} hidden", listing.hidden));
  if (const size_t binary = listing.files.size() - found.size(); binary > 0)
    skipped.push_back(fmt::format("{} binary", binary));
  if (listing.runs > 0) skipped.push_back(counted(listing.runs, "training run"));
  if (listing.others > 0) skipped.push_back(fmt::format("{} repeated, broken or special", listing.others));
  take_splits(quote_path(folder), lay_out_splits(files), files, std::move(skipped),
              [&](size_t i) { return identified(found[i], found[i].path, start_of(found[i])); });
  std::ranges::move(found, std::back_inserter(inputs_.unsplit));
}

void InputLister::add_from_hub(const std::string& name) {
  const auto cancelled = [&] {
    options_.stop_if_cancelled();
    return false;
  };
  HubData data(name, {.on_notice = on_notice_, .cancelled = cancelled});
  std::vector<DataFile> files;
  for (const fs::path& path : data.files()) {
    if (is_named_as_rows(path) || extension_of(path) == "txt") files.push_back({path, !is_named_as_rows(path)});
  }
  // The hub takes plain text for data only where there is nothing else.
  if (std::ranges::any_of(files, [](const DataFile& file) { return !file.is_text && !is_about_data(file.path); })) {
    std::erase_if(files, [](const DataFile& file) { return file.is_text; });
  }
  const SplitLayout layout = lay_out_splits(files);
  if (layout.subsets.size() > 1) {
    refuse("{} has {} subsets, such as {} and {}; name the folder of one, as in {}", quote(name), layout.subsets.size(),
           quote(*layout.subsets.begin()), quote(*layout.subsets.rbegin()),
           quote_path(fs::path(name) / *layout.subsets.rbegin()));
  }
  take_splits(quote(name), layout, files, {}, [&](size_t i) {
    Input input{quote(data.name_of(files[i].path), 240), data.download(files[i].path)};
    const std::string start = start_of(input);
    return identified(std::move(input), files[i].path, start);
  });
}

void InputLister::take_splits(const std::string& name, SplitLayout layout, std::span<const DataFile> files,
                              std::vector<std::string> skipped, const std::function<Input(size_t)>& input_of) {
  std::string splits;
  if (!layout.held_out.empty() && use_ == DataUse::kScoring) {
    splits = fmt::format(" of the {} split", layout.held_out_name);
    layout.left_out.insert(layout.left_out.end(), layout.training.begin(), layout.training.end());
    layout.training = std::exchange(layout.held_out, {});
  } else if (!layout.held_out.empty()) {
    splits =
        fmt::format(" to train on, and kept {} apart as the {} split", layout.held_out.size(), layout.held_out_name);
    if (layout.training.empty()) {
      refuse("{} has a {} split, such as {}, but no train split; to train on it all the same, name its files", name,
             layout.held_out_name, quote_path(files[layout.held_out[0]].path));
    }
  }
  if (layout.subsets.size() > 1) splits += fmt::format(", from {} folders", layout.subsets.size());
  if (!layout.about_data.empty())
    skipped.push_back(fmt::format("{} about the data (a README or the like)", layout.about_data.size()));
  if (!layout.left_out.empty()) {
    skipped.push_back(fmt::format("{} of another split or of none, such as {}", layout.left_out.size(),
                                  quote_path(files[layout.left_out[0]].path)));
  }
  notify(on_notice_, "{}: read {}{}{}{}", name, counted(std::ssize(layout.training), "file"), splits,
         skipped.empty() ? "" : "; skipped ", fmt::join(skipped, ", "));

  std::vector<fs::path> paths;
  for (const auto& [indices, inputs] :
       {std::pair{&layout.training, &inputs_.used}, {&layout.held_out, &inputs_.held_out}}) {
    for (const size_t i : *indices) {
      inputs->push_back(input_of(i));
      paths.push_back(files[i].path);
    }
  }
  if (const std::string missing = missing_shards(paths); !missing.empty()) notes_.add(name, missing);
}

}  // namespace whelp
