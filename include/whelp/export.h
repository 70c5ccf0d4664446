#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "whelp/error.h"
#include "whelp/options.h"

namespace whelp {

class Definition;

struct ExportOptions {
  /// "hf": a Hugging Face folder in f32, with an adapter merged into its base.
  /// "gguf": one file for llama.cpp, of a family that it has, with an adapter merged likewise.
  /// "packed": one safetensors file, with low-bit matrices, such as BDH's, as packed codes. Model opens it.
  std::string format;
  std::filesystem::path out;
  /// For "gguf": "f16", the default, or "q8_0". For "packed": "int8", "ternary" or "binary" rounds the matrices to that
  /// format, whatever they were trained in, and empty keeps the model's own.
  std::string quant;
  /// Replaces a file, or the model in a folder, that is already at `out`.
  bool force = false;
  /// Asked during a download, which it ends with an Error. The next attempt keeps what had arrived.
  std::function<bool()> should_stop;
  /// For a model with an architecture of the caller's own, which only "hf" takes: see whelp/definition.h.
  std::shared_ptr<const Definition> definition;
};

struct Exported {
  std::filesystem::path path;
  int64_t bytes = 0;
};

/// Writes a model, named as for Model, in another format, whole or not at all. It needs no device. Throws InputError
/// and Error.
Exported export_model(const std::filesystem::path& model, const ExportOptions& options,
                      const NoticeCallback& on_notice = {});

}  // namespace whelp
