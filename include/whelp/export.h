#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "whelp/divergence.h"
#include "whelp/error.h"
#include "whelp/options.h"

namespace whelp {

class Definition;

struct ExportOptions {
  /// "hf": a Hugging Face folder in f32, with an adapter merged into its base.
  /// "gguf": one file for llama.cpp, of a family that it has, with an adapter merged likewise.
  /// "gguf-lora": an adapter for llama.cpp, and beside it the base that it was trained on, unless that is a GGUF file.
  /// "packed": one safetensors file, with low-bit matrices, such as BDH's, as packed codes. Model opens it.
  std::string format;
  std::filesystem::path out;
  /// For "gguf": "f16", the default, "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0" or "tq2_0". For "packed": "int8",
  /// "ternary" or "binary" rounds the matrices to that format, whatever they were trained in, and empty keeps the
  /// model's own.
  std::string quant;
  /// Replaces a file, or the model in a folder, that is already at `out`.
  bool force = false;
  /// Asked during a download and while a GGUF file is made, which it ends with an Error. The next attempt keeps what
  /// had been downloaded.
  std::function<bool()> should_stop;
  /// For a model with an architecture of the caller's own, which only "hf" takes: see whelp/definition.h.
  std::shared_ptr<const Definition> definition;
  /// For "gguf": data, as for training, on which the blocks are to keep the layers' outputs. If it is empty, a tuned
  /// run that is rounded to fewer than 8 bits takes its own data. {"none"} rounds plainly.
  std::vector<std::filesystem::path> calibrate;
  /// Only calibration uses one.
  DeviceChoice device;
};

struct Exported {
  std::filesystem::path path;
  int64_t bytes = 0;
  /// Of all the tensors in a GGUF file.
  std::optional<double> bits_per_weight;
  /// For Ollama, beside a GGUF file.
  std::optional<std::filesystem::path> modelfile;
  /// Of a calibrated file from its source, and whether that was measured on other data than the calibration's.
  std::optional<Divergence> divergence;
  bool held_out = false;
  /// For "gguf-lora": the GGUF file that the adapter is for.
  std::optional<std::filesystem::path> base;
};

/// Writes a model, named as for Model, in another format, whole or not at all. Throws InputError and Error.
Exported export_model(const std::filesystem::path& model, const ExportOptions& options,
                      const NoticeCallback& on_notice = {});

}  // namespace whelp
