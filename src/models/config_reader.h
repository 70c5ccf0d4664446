#pragma once

#include <nlohmann/json.hpp>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "whelp/options.h"
#include "whelp/settings.h"

namespace whelp {

/// A config.json as a family reads it. Each value that is read is also written, defaults included, so the code that
/// reads a config is the code that saves it. A refusal names the key.
///
/// A key may be tied to a `setting` of runs. If the run has that setting, it takes the place of the file's value: that
/// is how a model gets its sizes from scratch, and another dropout or context in fine-tuning.
class ConfigReader {
 public:
  /// The file is null for a model that is made from scratch.
  ConfigReader(nlohmann::json file, SettingValues settings, NoticeCallback on_notice = {});

  // `otherwise` is what transformers takes for a key that is absent.
  int size(const char* key, int64_t otherwise, const char* setting = "");
  /// Likewise, but null counts as absent.
  int optional_size(const char* key, int64_t otherwise, const char* setting = "");
  /// Like size, but it refuses 0.
  int positive_size(const char* key, int64_t otherwise);
  /// From 0 to 1.
  float fraction(const char* key, float otherwise, const char* setting = "");
  double number(const char* key, double otherwise);
  bool flag(const char* key, bool otherwise);
  /// The name of one of nn's activations.
  std::string activation(const char* key, const char* otherwise);
  /// A size that is computed from several keys, and is tied to a setting.
  int64_t tied_size(const char* setting, int64_t own);

  /// Refuses any other value of a key that is present.
  void expect(const char* key, const std::vector<nlohmann::json>& understood) const;
  /// Any value, such as a list, or null if it is absent.
  const nlohmann::json& take(const char* key);
  /// For a key that changes nothing in this family: it counts as read, and is not written.
  void ignore(const char* key) { read_.insert(key); }
  void write(const char* key, nlohmann::json value);

  [[nodiscard]] bool from_scratch() const { return file_.is_null(); }
  [[nodiscard]] bool was_read(const char* key) const { return read_.contains(key); }
  [[nodiscard]] const nlohmann::json& file() const { return file_; }
  [[nodiscard]] const SettingValues& settings() const { return settings_; }
  [[nodiscard]] const NoticeCallback& on_notice() const { return on_notice_; }

  [[nodiscard]] const nlohmann::json& written() const { return written_; }
  /// The values of the keys that are tied to settings.
  [[nodiscard]] const SettingValues& tied_settings() const { return tied_; }

 private:
  template <typename T>
  T tie(const char* setting, T own);

  nlohmann::json file_;
  SettingValues settings_;
  NoticeCallback on_notice_;
  std::set<std::string> read_;
  nlohmann::json written_;
  SettingValues tied_;
};

}  // namespace whelp
