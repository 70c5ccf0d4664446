#include "train/records/metrics.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "io/json.h"
#include "io/messages.h"

namespace whelp {
namespace {

constexpr int kVersion = 1;
/// Room for a measure of each of 256 layers.
constexpr size_t kMaxLineBytes = 16384;

/// The shortest text that reads back as the same f32, so that a chart drawn from the file is the same chart.
std::string to_json(float value) { return std::isfinite(value) ? fmt::to_string(value) : "null"; }
std::string to_json(bool value) { return fmt::to_string(value); }

/// As it reads back from a line.
float as_scalar(float value) { return std::isfinite(value) ? value : static_cast<float>(kNoLoss); }
float as_scalar(bool value) { return value ? 1 : 0; }

double number(const nlohmann::json& record, std::string_view key) {
  const nlohmann::json& value = member(record, key);
  if (value.is_boolean()) return as_scalar(value.get<bool>());
  return value.is_number() ? value.get<double>() : kNoLoss;
}

bool is_plotted(std::string_view key) {
  return key != "version" && key != "step" && key != "elapsed_s" && key != "best";
}

double seconds_since_1970() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

/// Calls visit(step, record) for each line up to `state`, and returns where the last of them ends.
template <typename Visit>
int64_t for_each_line(const std::filesystem::path& path, const RunState& state, Visit visit) {
  if (!std::filesystem::exists(path)) return 0;
  const MappedFile file(path);
  const std::string_view text = file.bytes();
  size_t kept_bytes = 0;
  for (size_t start = 0, end = 0; (end = text.find('\n', start)) != std::string_view::npos; start = end + 1) {
    if (end - start > kMaxLineBytes) continue;
    const auto record = nlohmann::json::parse(text.substr(start, end - start), nullptr, false);
    if (const double version = number(record, "version"); version > kVersion) {
      refuse("{} has version {}, and this whelp reads up to {}: use a newer whelp", quote_path(path), version,
             kVersion);
    }
    if (!member(record, "step").is_number_integer()) continue;
    const auto step = record["step"].get<int64_t>();
    if (step > (record.contains("val_loss") ? state.validated_step : state.step)) break;
    visit(step, record);
    kept_bytes = end + 1;
  }
  return static_cast<int64_t>(kept_bytes);
}

}  // namespace

MetricsLog::MetricsLog(const std::filesystem::path& path, const RunState& state)
    : past_(read_past(path, state)),
      file_(path, past_.kept_bytes),
      origin_(seconds_since_1970() - past_.seconds_before),
      events_(path.parent_path(), seconds_since_1970()) {
  replay_events(path, state);
}

MetricsLog::Past MetricsLog::read_past(const std::filesystem::path& path, const RunState& state) {
  Past past;
  past.kept_bytes = for_each_line(path, state, [&](int64_t step, const nlohmann::json& record) {
    if (record.contains("val_loss")) {
      past.chart.add_validation(step, static_cast<float>(number(record, "val_loss")));
    } else {
      past.chart.add_training(step, static_cast<float>(number(record, "loss")));
    }
    if (number(record, "skipped") == 1) ++past.skipped_steps;
    past.seconds_before = std::fmax(number(record, "elapsed_s"), past.seconds_before);
  });
  return past;
}

void MetricsLog::replay_events(const std::filesystem::path& path, const RunState& state) {
  for_each_line(path, state, [&](int64_t step, const nlohmann::json& record) {
    std::vector<ScalarSummary> scalars;
    for (auto item = record.begin(); item != record.end(); ++item) {
      if (is_plotted(item.key())) scalars.push_back({item.key(), static_cast<float>(number(record, item.key()))});
    }
    events_.add(step, origin_ + std::fmax(number(record, "elapsed_s"), 0), scalars);
  });
  events_.flush();
}

void MetricsLog::add_step(int64_t step, const StepFigures& figures, float lr, double tokens_per_s) {
  const auto loss = static_cast<float>(figures.loss);
  past_.chart.add_training(step, loss);
  if (figures.skipped) ++past_.skipped_steps;

  std::vector<Figure> line{{"loss", loss},
                           {"lr", lr},
                           {"grad_norm", static_cast<float>(figures.gradient_norm)},
                           {"skipped", figures.skipped}};
  if (figures.loss_scale > 0) line.push_back({"loss_scale", figures.loss_scale});
  for (const auto& [name, mean] : figures.measures) line.push_back({name, static_cast<float>(mean)});
  line.push_back({"tokens_per_s", static_cast<float>(std::round(tokens_per_s))});
  append(step, line);
}

void MetricsLog::add_validation(const Validation& validation) {
  const auto loss = static_cast<float>(validation.loss);
  past_.chart.add_validation(validation.step, loss);
  append(validation.step, {{"val_loss", loss}, {"best", validation.best}});
}

void MetricsLog::append(int64_t step, const std::vector<Figure>& figures) {
  const double elapsed =
      past_.seconds_before + std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  std::string fields;
  std::vector<ScalarSummary> scalars;
  for (const Figure& figure : figures) {
    std::visit(
        [&](auto value) {
          fields += fmt::format("\"{}\":{},", figure.name, to_json(value));
          if (is_plotted(figure.name)) scalars.push_back({figure.name, as_scalar(value)});
        },
        figure.value);
  }
  file_.append(fmt::format("{{\"version\":{},\"step\":{},{}\"elapsed_s\":{:.3f}}}\n", kVersion, step, fields, elapsed));
  events_.add(step, origin_ + elapsed, scalars);
  events_.flush();
}

}  // namespace whelp
