#include "train/metrics.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/json.h"
#include "formats/messages.h"

namespace whelp {
namespace {

constexpr int kVersion = 1;
constexpr size_t kMaxLineBytes = 4096;

/// The shortest text that reads back as the same f32, so that a chart drawn from the file is the same chart.
std::string to_json(float value) { return std::isfinite(value) ? fmt::to_string(value) : "null"; }

double number(const nlohmann::json& record, std::string_view key) {
  const nlohmann::json& value = member(record, key);
  return value.is_number() ? value.get<double>() : kNoLoss;
}

}  // namespace

MetricsLog::MetricsLog(const std::filesystem::path& path, const RunState& state)
    : past_(read_past(path, state)), file_(path, past_.kept_bytes) {}

MetricsLog::Past MetricsLog::read_past(const std::filesystem::path& path, const RunState& state) {
  Past past;
  if (!std::filesystem::exists(path)) return past;
  const MappedFile file(path);
  const std::string_view text = file.bytes();
  for (size_t start = 0, end = 0; (end = text.find('\n', start)) != std::string_view::npos; start = end + 1) {
    if (end - start > kMaxLineBytes) continue;
    const auto record = nlohmann::json::parse(text.substr(start, end - start), nullptr, false);
    if (const double version = number(record, "version"); version > kVersion) {
      refuse("{} has version {}, and this whelp reads up to {}: use a newer whelp", quote_path(path), version,
             kVersion);
    }
    if (!member(record, "step").is_number_integer()) continue;
    const auto step = record["step"].get<int64_t>();
    const bool validation = record.contains("val_loss");
    if (step > (validation ? state.validated_step : state.step)) break;
    if (validation) {
      past.chart.add_validation(step, static_cast<float>(number(record, "val_loss")));
    } else {
      past.chart.add_training(step, static_cast<float>(number(record, "loss")));
    }
    past.kept_bytes = static_cast<int64_t>(end + 1);
    past.seconds_before = std::fmax(number(record, "elapsed_s"), past.seconds_before);
  }
  return past;
}

void MetricsLog::add_step(int64_t step, const StepFigures& figures, float rate, double tokens_per_s) {
  const auto loss = static_cast<float>(figures.loss);
  past_.chart.add_training(step, loss);
  append(step,
         fmt::format(R"("loss":{},"lr":{},"grad_norm":{},"skipped":{},"tokens_per_s":{:.0f})", to_json(loss),
                     to_json(rate), to_json(static_cast<float>(figures.gradient_norm)), figures.skipped, tokens_per_s));
}

void MetricsLog::add_validation(const Validation& validation) {
  const auto loss = static_cast<float>(validation.loss);
  past_.chart.add_validation(validation.step, loss);
  append(validation.step, fmt::format(R"("val_loss":{},"best":{})", to_json(loss), validation.best));
}

void MetricsLog::append(int64_t step, std::string_view fields) {
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
  file_.append(fmt::format("{{\"version\":{},\"step\":{},{},\"elapsed_s\":{:.3f}}}\n", kVersion, step, fields,
                           past_.seconds_before + elapsed.count()));
}

}  // namespace whelp
