#include "whelp/export.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"

namespace whelp::app {
namespace {

ExitStatus run_export(const Arguments& arguments) {
  const ExportOptions options{.format = arguments.text("format").value_or(""),
                              .out = arguments.path("out").value_or(""),
                              .quant = arguments.text("quant").value_or(""),
                              .force = arguments.on("force")};
  const bool json = arguments.on("json");
  const Exported result = export_model(arguments.list("MODEL").front(), options, print_notice);
  if (json) {
    print_json({{"path", result.path.string()}, {"bytes", result.bytes}});
  } else {
    print_result(fmt::format("path   {}\nbytes  {}\n", result.path.string(), with_commas(result.bytes)));
  }
  return kDone;
}

}  // namespace

Command export_command() {
  return {.name = "export",
          .summary = "Write a trained model in another format",
          .positionals = {{"MODEL", "A folder, such as the --out of a run, or a name on the Hugging Face hub"}},
          .flags = {{"format", "NAME",
                     "hf: a Hugging Face folder; gguf: a file for llama.cpp; packed: a low-bit BDH in one file"},
                    {"out", "PATH", "Where to write it"},
                    {"quant", "NAME",
                     "For gguf, f16 or q8_0 [f16]; for packed, quantize the matrices to int8, ternary or binary"},
                    {"force", "", "Replace what is already at --out"}},
          .examples = {"whelp export run --format hf --out merged",
                       "whelp export run --format gguf --quant q8_0 --out model.gguf",
                       "whelp export run --format packed --out small.safetensors"},
          .run = run_export};
}

}  // namespace whelp::app
