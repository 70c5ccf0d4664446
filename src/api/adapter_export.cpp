#include "api/adapter_export.h"

#include <set>
#include <string>

#include "core/error.h"
#include "io/gguf_file.h"
#include "weights/gguf_adapter.h"
#include "weights/gguf_model.h"
#include "weights/modelfile.h"

namespace whelp {

namespace fs = std::filesystem;

std::optional<fs::path> base_to_write(const ModelStore& source, const fs::path& out) {
  // An adapter's file has no place for a chat template, nor for rows of a table that is also the head.
  const bool serves =
      is_gguf_file(source.base_path()) && source.mix() == nullptr && !source.has_token_rows() &&
      matrices_to_merge(source.architecture()).empty() &&
      ModelStore(source.base_path()).tokenizer().info().chat_template == source.tokenizer().info().chat_template;
  if (serves) return std::nullopt;
  return fs::path(out).replace_extension(".base.gguf");
}

Exported export_adapter_files(const ModelStore& source, const std::optional<fs::path>& new_base,
                              const ExportOptions& options, const NoticeCallback& on_notice) {
  const Architecture& model = source.architecture();
  Exported exported{.path = options.out, .base = new_base.value_or(source.base_path())};
  if (new_base) {
    const std::set<std::string> merged = matrices_to_merge(model);
    BlockTypes blocks = model.blocks();
    for (const std::string& name : merged) blocks.erase(name);
    const auto read = [&](const Parameter& parameter) {
      if (options.should_stop && options.should_stop()) fail("the export was stopped");
      return merged.contains(parameter.name) ? source.merged_weight(parameter) : source.stored_weight(parameter);
    };
    exported.bits_per_weight =
        write_gguf_model(*new_base, model.base(), source.tokenizer(), read, blocks, source.mix(), on_notice);
  }
  write_gguf_adapter(options.out, model, [&](const Parameter& factor) { return source.weight(factor); });
  exported.bytes = static_cast<int64_t>(fs::file_size(options.out));
  exported.modelfile = write_modelfile(options.out, source.tokenizer(), on_notice, *exported.base);
  return exported;
}

}  // namespace whelp
