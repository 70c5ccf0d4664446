#include "api/gguf_export.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <optional>
#include <vector>

#include "api/calibration.h"
#include "core/error.h"
#include "core/mentions.h"
#include "io/messages.h"
#include "models/added_terms.h"
#include "quant/round_to_blocks.h"
#include "weights/gguf_model.h"
#include "weights/modelfile.h"

namespace whelp {
namespace {

bool declines_calibration(const ExportOptions& options) {
  return options.calibrate.size() == 1 && options.calibrate.front() == "none";
}

bool is_adapted(const ModelStore& source, const Parameter& parameter) {
  const std::optional<LoraConfig>& lora = source.architecture().lora();
  return lora && is_adaptable(parameter) && lora->modules.contains(module_of(parameter));
}

/// As its files hold it, unless an adapter changes it.
StoredWeight weight_of(const ModelStore& source, const Parameter& parameter) {
  return is_adapted(source, parameter) ? source.merged_weight(parameter) : source.stored_weight(parameter);
}

void tell_of_rounding_twice(const ModelStore& source, const Mix& mix, const BlockTypes& wanted,
                            const NoticeCallback& on_notice) {
  const BlockTypes& held = source.architecture().blocks();
  int64_t merged = 0;
  int64_t changed = 0;
  for (const Parameter& parameter : source.parameters()) {
    if (!held.contains(parameter.name) || !wanted.contains(parameter.name)) continue;
    merged += is_adapted(source, parameter) ? 1 : 0;
    changed += held.at(parameter.name) != wanted.at(parameter.name) ? 1 : 0;
  }
  // An adapter that was trained on blocks would gain nothing from the float model.
  if (merged > 0) {
    notify(on_notice, "rounding the merged weights again can erase a small update; {} keeps it exactly",
           option("format", "gguf-lora"));
  } else if (changed > 0) {
    notify(on_notice,
           "{} rounds {} a second time, which adds to the first error; the float model would give a better file",
           mix.name, counted(changed, "tensor"));
  }
}

/// Three levels hold only what was trained for them. The first rows of each matrix tell.
void tell_of_ternary_loss(const ModelStore& source, const BlockTypes& wanted, const NoticeCallback& on_notice) {
  constexpr int64_t kSampledBlocks = 64;
  const std::vector<float> evenly(block_of(DType::tq2_0), 1);
  double lost = 0;
  double total = 0;
  for (const Parameter& parameter : source.parameters()) {
    if (!wanted.contains(parameter.name) || wanted.at(parameter.name) != DType::tq2_0) continue;
    const StoredWeight stored = source.stored_weight(parameter);
    const int64_t count = std::min(stored.type.elements(), kSampledBlocks * block_of(DType::tq2_0));
    const TensorView sample = stored.elements(0, count);
    const std::vector<double> exact = sample.to(DType::f32).values();
    const std::vector<double> rounded = round_to_blocks(sample, DType::tq2_0, parameter.name, evenly).values();
    for (int64_t i = 0; i < count; ++i) {
      lost += (rounded[i] - exact[i]) * (rounded[i] - exact[i]);
      total += exact[i] * exact[i];
    }
  }
  if (lost > total / 100) {
    notify(on_notice,
           "tq2_0 is for weights that are ternary already, and these are not: it loses {}% of their sum of squares, "
           "where q4_k_m loses under 1%, so expect nonsense",
           std::lround(100 * lost / total));
  } else if (total > 0 && source.architecture().lora()) {
    notify(on_notice, "rounding to tq2_0 undoes the adapter; {} keeps it", option("format", "gguf-lora"));
  }
}

/// With 8 bits there is little to gain, so only data that was given counts.
bool may_calibrate(const Mix* mix, const ExportOptions& options) {
  return mix != nullptr && !declines_calibration(options) && (mix->type != DType::q8_0 || !options.calibrate.empty());
}

}  // namespace

const Mix* mix_to_export(const ExportOptions& options) {
  const Mix* mix = find_mix(options.quant);
  if (mix != nullptr) return mix;
  if (!options.quant.empty() && options.quant != "f16") {
    refuse("with {}, {} takes f16, {}, not {}", option("format", "gguf"), option("quant"), mix_names(),
           quote(options.quant));
  }
  if (!options.calibrate.empty() && !declines_calibration(options)) {
    refuse("{} is for rounding to blocks; add one such as {}", option("calibrate"), option("quant", "q4_k_m"));
  }
  return nullptr;
}

Exported export_gguf_file(ModelStore& source, const Mix* mix, const ExportOptions& options,
                          const NoticeCallback& on_notice) {
  const Architecture model = source.architecture().base();
  const BlockTypes wanted = mix != nullptr ? block_types(model, *mix) : BlockTypes{};
  if (mix != nullptr) {
    tell_of_rounding_twice(source, *mix, wanted, on_notice);
    tell_of_ternary_loss(source, wanted, on_notice);
  }
  const StoredWeights merged = [&](const Parameter& parameter) { return weight_of(source, parameter); };
  const std::unique_ptr<Calibration> calibration =
      may_calibrate(mix, options) ? Calibration::open(source, merged, wanted, options, on_notice) : nullptr;
  const auto read = [&](const Parameter& parameter) {
    if (options.should_stop && options.should_stop()) fail("the export was stopped");
    return calibration ? calibration->weight(parameter) : merged(parameter);
  };

  Exported exported{options.out};
  exported.bits_per_weight = write_gguf_model(options.out, model, source.tokenizer(), read, wanted, mix, on_notice);
  exported.bytes = static_cast<int64_t>(std::filesystem::file_size(options.out));
  exported.modelfile = write_modelfile(options.out, source.tokenizer(), on_notice);
  if (!calibration) return exported;
  try {
    exported.divergence = calibration->compare(options.out);
    exported.held_out = calibration->has_held_out();
  } catch (const Error& error) {
    notify(on_notice, "the file is written, but could not be compared with its source: {}", error);
  }
  return exported;
}

}  // namespace whelp
