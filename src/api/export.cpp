#include "whelp/export.h"

#include <algorithm>

#include "core/error.h"
#include "formats/messages.h"
#include "models/bdh_config.h"
#include "models/model_folder.h"
#include "models/packed_model.h"
#include "models/passes.h"

namespace whelp {
namespace {

namespace fs = std::filesystem;

void check_target(const fs::path& model, const ExportOptions& options) {
  if (options.out.empty()) refuse("name the file to write with --out");
  const std::string name = quote_path(options.out);
  std::error_code error;
  if (!options.out.has_filename() || fs::is_directory(options.out, error)) {
    refuse("--out {} is a folder, but a packed model is one file; name the file", name);
  }
  if (!fs::exists(fs::symlink_status(options.out, error))) return;
  if (!fs::is_regular_file(options.out, error)) refuse("--out {} is not a regular file; choose another name", name);
  for (const char* file : {kWeightsFile, kConfigFile, "tokenizer.json"}) {
    if (fs::equivalent(options.out, model / file, error)) {
      refuse("--out {} is a part of the model that is being exported; choose another name", name);
    }
  }
  if (!options.force) refuse("--out {} exists already; choose another name, or add --force to replace it", name);
}

BdhConfig rounded(BdhConfig config, std::string_view quant, const NoticeCallback& on_notice) {
  const WeightFormat format = weight_format_named(quant).value_or(WeightFormat::floats);
  if (format == WeightFormat::floats) refuse("--quant takes int8, ternary or binary, not {}", quote(quant));
  bool changed = false;
  for (Quantization* matrix : {&config.encoder, &config.encoder_v, &config.decoder}) {
    changed |= matrix->weights != format;
    matrix->weights = format;
  }
  if (changed) {
    notify(on_notice,
           "rounding to {0} after training, which can cost much more than training with --quant {0}: compare the two "
           "models with `whelp eval`",
           quant);
  }
  return config;
}

void export_packed(const fs::path& path, const ExportOptions& options, const NoticeCallback& on_notice) {
  const ModelFolder source(path);
  if (source.is_packed()) refuse("{} is packed already; export the folder that it came from", quote_path(path));
  const auto* trained = dynamic_cast<const Bdh*>(&source.architecture());
  if (trained == nullptr) refuse("--format packed is for BDH, and {} holds another model", quote_path(path));
  check_target(path, options);

  const Bdh model(options.quant.empty() ? trained->config() : rounded(trained->config(), options.quant, on_notice));
  if (std::ranges::none_of(parameters_of(model), is_low_bit)) {
    refuse(
        "{} has only float matrices, so there is nothing to pack; train it further with `whelp train --quant ternary`, "
        "or add --quant int8 to round it as it is",
        quote_path(path));
  }
  if (options.out.has_parent_path()) create_folder(options.out.parent_path());
  write_packed_model(options.out, model, source.tokenizer(),
                     [&](const Parameter& parameter) { return source.weight(parameter); });
}

}  // namespace

Exported export_model(const fs::path& model, const ExportOptions& options, const NoticeCallback& on_notice) {
  if (options.format.empty()) refuse("name the format to write: --format packed");
  if (options.format != "packed")
    refuse("whelp cannot write --format {}; it writes only packed", quote(options.format));
  export_packed(model, options, on_notice);
  return {options.out, static_cast<int64_t>(fs::file_size(options.out))};
}

}  // namespace whelp
