#include "whelp/export.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"
#include "device_flags.h"
#include "system.h"
#include "whelp/error.h"

namespace whelp::app {
namespace {

nlohmann::ordered_json json_of(const Exported& result) {
  nlohmann::ordered_json report{{"path", result.path.string()}, {"bytes", result.bytes}};
  if (result.bits_per_weight) report["bits_per_weight"] = *result.bits_per_weight;
  if (result.base) report["base"] = result.base->string();
  if (result.modelfile) report["modelfile"] = result.modelfile->string();
  if (const auto& lost = result.divergence) {
    report.update({{"kl_divergence", lost->kl},
                   {"kl_stderr", lost->kl_stderr},
                   {"top_agreement", lost->top_agreement},
                   {"loss", lost->loss},
                   {"reference_loss", lost->reference_loss},
                   {"tokens", lost->tokens},
                   {"held_out", result.held_out}});
  }
  return report;
}

std::string text_of(const Exported& result) {
  std::vector<std::pair<std::string_view, std::string>> rows{{"path", result.path.string()},
                                                             {"bytes", with_commas(result.bytes)}};
  if (result.bits_per_weight) rows.emplace_back("bits per weight", fmt::format("{:.2f}", *result.bits_per_weight));
  if (result.base) rows.emplace_back("base", result.base->string());
  if (result.modelfile) rows.emplace_back("Modelfile", result.modelfile->string());
  if (const auto& lost = result.divergence) {
    rows.emplace_back("KL divergence", fmt::format("{:.4f} ± {:.4f}, on {} tokens that {}", lost->kl, lost->kl_stderr,
                                                   with_commas(lost->tokens),
                                                   result.held_out ? "were held out" : "it was calibrated on"));
    rows.emplace_back("same top token", fmt::format("{:.1f}%", 100 * lost->top_agreement));
    rows.emplace_back("loss", fmt::format("{:.4f}, from {:.4f}", lost->loss, lost->reference_loss));
  }
  size_t width = 0;
  for (const auto& row : rows) width = std::max(width, row.first.size());
  std::string text;
  for (const auto& [name, value] : rows) text += fmt::format("{:{}}  {}\n", name, width, value);
  return text;
}

ExitStatus run_export(const Arguments& arguments) {
  const std::vector<std::string> data =
      arguments.path("calibrate") ? arguments.list("calibrate") : std::vector<std::string>{};
  const ExportOptions options{.format = arguments.text("format").value_or(""),
                              .out = arguments.path("out").value_or(""),
                              .quant = arguments.text("quant").value_or(""),
                              .force = arguments.on("force"),
                              .should_stop = interrupted,
                              .calibrate = {data.begin(), data.end()},
                              .device = device_choice(arguments)};
  const bool json = arguments.on("json");
  // An exit at once would leave a hidden part of the file, which may be gigabytes.
  if (options.format.starts_with("gguf")) defer_interrupts();
  Exported result;
  try {
    result = export_model(arguments.list("MODEL").front(), options, print_notice);
  } catch (const Error&) {
    if (!interrupted()) throw;
    return kInterrupted;
  }
  if (json) {
    print_json(json_of(result));
  } else {
    print_result(text_of(result));
  }
  return kDone;
}

}  // namespace

Command export_command() {
  std::vector<Flag> flags{
      {"format", "NAME",
       "hf: a Hugging Face folder; gguf: a file for llama.cpp and Ollama; gguf-lora: an adapter for llama.cpp; packed: "
       "a low-bit BDH in one file"},
      {"out", "PATH", "Where to write it"},
      {"quant", "NAME",
       "For gguf: f16, q8_0, q6_k, q5_k_m, q4_k_m, q4_0 or tq2_0 [f16]; for packed: int8, ternary or binary"},
      {"calibrate", "DATA",
       "Round so as to keep the layers' outputs on this data, or none; by default a tuned run's own, below 8 bits"},
      {"force", "", "Replace what is already at --out"}};
  return {.name = "export",
          .summary = "Write a trained model in another format",
          .positionals = {{"MODEL",
                           "A folder, such as the --out of a run, a GGUF file, or a name on the Hugging Face hub"}},
          .flags = with_device_flags(std::move(flags)),
          .examples = {"whelp export run --format hf --out merged",
                       "whelp export run --format gguf --quant q4_k_m --out model.gguf",
                       "whelp export run --format packed --out small.safetensors"},
          .run = run_export};
}

}  // namespace whelp::app
