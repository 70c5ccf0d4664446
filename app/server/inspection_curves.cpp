#include <fmt/format.h>

#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>

#include "server/inspection.h"

namespace whelp::app {
namespace {

using nlohmann::json;

constexpr int kMetricsVersion = 1;
constexpr size_t kMostLineBytes = 16384;
constexpr size_t kMostPoints = 1000;

/// Null if the line is damaged.
json parse_record(const std::string& line) {
  json record = json::parse(line, nullptr, false);
  if (!record.is_object()) return nullptr;
  if (const json& version = record["version"]; version.is_number() && version > kMetricsVersion) {
    throw InputError(fmt::format("metrics.jsonl has version {}, and this whelp reads up to {}: use a newer whelp",
                                 version.dump(), kMetricsVersion));
  }
  return record["step"].is_number_integer() ? record : json();
}

/// Null if it is missing or was not finite.
json figure(const json& record, const char* key) {
  const auto value = record.find(key);
  return value != record.end() && value->is_number() ? *value : json();
}

json figures(const std::string& line, std::initializer_list<const char*> keys) {
  const json record = parse_record(line);
  if (record.is_null()) return nullptr;
  json chosen;
  for (const char* key : keys) chosen[key] = figure(record, key);
  return chosen;
}

/// Evenly spaced lines and the last, of however many. Only these are ever parsed, so a long run is quick to poll.
class Curve {
 public:
  void add(std::string_view line) {
    last_ = line;
    if (seen_++ % stride_ != 0) return;
    kept_.push_back(last_);
    if (kept_.size() < kMostPoints) return;
    for (size_t i = 1; i < kMostPoints / 2; ++i) kept_[i] = std::move(kept_[2 * i]);
    kept_.resize(kMostPoints / 2);
    stride_ *= 2;
  }

  [[nodiscard]] const std::string& last() const { return last_; }

  /// [[step, figure], …]
  [[nodiscard]] json points(const char* key) const {
    json points = json::array();
    const auto add_point = [&](const std::string& line) {
      const json record = parse_record(line);
      if (!record.is_null()) points.push_back(json::array({record["step"], figure(record, key)}));
    };
    for (const std::string& line : kept_) add_point(line);
    if (!kept_.empty() && kept_.back() != last_) add_point(last_);
    return points;
  }

 private:
  std::vector<std::string> kept_;
  std::string last_;
  int64_t seen_ = 0;
  int64_t stride_ = 1;
};

/// Passes over lines that are too long, and a last one that is still being written.
void for_each_line(std::istream& file, const std::function<void(std::string_view)>& visit) {
  std::string line(kMostLineBytes + 1, '\0');
  while (file.getline(line.data(), std::ssize(line)), !file.eof() && !file.bad()) {
    if (file.fail()) {
      file.clear();
      file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    } else {
      visit({line.data(), static_cast<size_t>(file.gcount() - 1)});
    }
  }
}

}  // namespace

json inspect_curves(const Model& model) {
  const std::filesystem::path path = model.info().path / "metrics.jsonl";
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) {
    throw InputError("the model has no metrics.jsonl beside it; serve the folder of a run to see its curves");
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("the run's metrics.jsonl cannot be read; check its permissions");

  Curve training;
  Curve validation;
  std::string best;
  for_each_line(file, [&](std::string_view line) {
    const auto holds = [&](std::string_view part) { return line.find(part) != std::string_view::npos; };
    if (holds(R"("loss")")) return training.add(line);
    if (holds(R"("val_loss")")) validation.add(line);
    if (holds(R"("best":true)")) best = line;
  });
  return {{"training", training.points("loss")},
          {"validation", validation.points("val_loss")},
          {"latest", figures(training.last(), {"step", "loss", "lr", "tokens_per_s", "elapsed_s"})},
          {"best", figures(best, {"step", "val_loss"})}};
}

}  // namespace whelp::app
