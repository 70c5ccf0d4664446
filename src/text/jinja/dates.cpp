#include "text/jinja/dates.h"

#include <fmt/chrono.h>

#include <chrono>
#include <iomanip>
#include <mutex>
#include <sstream>

#include "core/error.h"
#include "io/messages.h"

namespace whelp {
namespace {

std::tm now() {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const std::time_t time = std::time(nullptr);
  return *std::localtime(&time);  // NOLINT(concurrency-mt-unsafe): under the lock
}

}  // namespace

std::string today() { return fmt::format("{:%Y-%m-%d}", now()); }

std::tm time_of(std::string_view date) {
  using namespace std::chrono;
  if (date.empty()) return now();
  std::tm time{};
  std::istringstream text{std::string(date)};
  text >> std::get_time(&time, "%Y-%m-%d");
  const year_month_day day = year(time.tm_year + 1900) / (time.tm_mon + 1) / time.tm_mday;
  if (text.fail() || !day.ok()) refuse("{} is not a date such as 2026-03-09", quote(date));
  time.tm_wday = static_cast<int>(weekday(day).c_encoding());
  time.tm_yday = static_cast<int>((sys_days(day) - sys_days(day.year() / January / 1)).count());
  return time;
}

}  // namespace whelp
