#pragma once

#include <filesystem>
#include <optional>

#include "weights/model_store.h"
#include "whelp/export.h"

// An adapter for llama.cpp, with the base that it was trained on.

namespace whelp {

/// Where the base goes, beside `out`, unless it is a GGUF file that serves as it is.
std::optional<std::filesystem::path> base_to_write(const ModelStore& source, const std::filesystem::path& out);

/// The source has LoRA and has_gguf(), and its files may be written.
Exported export_adapter_files(const ModelStore& source, const std::optional<std::filesystem::path>& new_base,
                              const ExportOptions& options, const NoticeCallback& on_notice);

}  // namespace whelp
