#include "train/records/loss_chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

namespace whelp {
namespace {

// The edges of the plot, in a picture of 880 x 480.
constexpr double kLeft = 64;
constexpr double kRight = 848;
constexpr double kTop = 84;
constexpr double kBottom = 424;
constexpr size_t kMaxDots = 60;

constexpr std::string_view kHead =
    R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 880 480" width="880" height="480" role="img">
<style>
text { font: 13px system-ui, sans-serif; fill: #59636e }
polyline, line { fill: none; stroke-linejoin: round; stroke-linecap: round }
.paper { fill: #fff }
.title { font-size: 19px; font-weight: 600; fill: #1f2328 }
.grid { stroke: #e6e9ed }
.noise { stroke: #2f6fde; stroke-opacity: .25 }
.training { stroke: #2f6fde; stroke-width: 2 }
.validation { stroke: #e0701a; stroke-width: 2 }
.dot { fill: #e0701a }
.best { fill: none; stroke: #e0701a; stroke-width: 1.5 }
@media (prefers-color-scheme: dark) {
  text { fill: #9198a1 }
  .paper { fill: #0d1117 }
  .title { fill: #f0f6fc }
  .grid { stroke: #262c36 }
  .noise, .training { stroke: #58a6ff }
}
</style>
<rect class="paper" width="880" height="480"/>
<line class="training" x1="652" x2="672" y1="57" y2="57"/><text x="679" y="61">training</text>
<text x="456" y="467" text-anchor="middle">step</text>
)";

constexpr std::string_view kValidationKey =
    R"(<line class="validation" x1="752" x2="772" y1="57" y2="57"/><text x="779" y="61">validation</text>
)";

std::string escape_xml(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '<' || letter == '>' || letter == '&') {
      escaped += fmt::format("&#{};", int{letter});
    } else {
      escaped += static_cast<unsigned char>(letter) < 0x20 ? ' ' : letter;
    }
  }
  return escaped;
}

/// The least of 1, 2 or 5 times a power of ten that cuts a span into at most `parts`.
double tick_spacing(double span, double parts) {
  const double power = std::pow(10, std::floor(std::log10(span / parts)));
  for (const double factor : {1, 2, 5}) {
    if (span <= factor * power * parts) return factor * power;
  }
  return 10 * power;
}

struct Axes {
  double steps = 1;
  double low = 0;
  double high = 1;
  double spacing = 0.2;

  [[nodiscard]] double x(double step) const { return std::lerp(kLeft, kRight, std::clamp(step / steps, 0.0, 1.0)); }
  [[nodiscard]] double y(double loss) const {
    return std::lerp(kBottom, kTop, std::clamp((loss - low) / (high - low), 0.0, 1.0));
  }
};

Axes fit_axes(std::span<const LossPoint> training, std::span<const LossPoint> validation, int64_t steps) {
  std::vector<double> losses;
  for (const auto& curve : {training, validation}) {
    for (const LossPoint& point : curve) losses.push_back(point.loss);
  }
  if (losses.empty()) return {static_cast<double>(steps)};
  const double low = std::ranges::min(losses);
  // A loss that explodes runs along the top edge, and does not flatten the rest.
  const double high = std::max(std::min(std::ranges::max(losses), 3 * losses.front()), low * 1.01 + 0.01);
  const double spacing = tick_spacing(high - low, 8);
  return {static_cast<double>(steps), std::floor(low / spacing) * spacing, std::ceil(high / spacing) * spacing,
          spacing};
}

std::string grid(const Axes& axes) {
  const int decimals = std::max(0, static_cast<int>(std::ceil(-std::log10(axes.spacing) - 1e-9)));
  std::string svg;
  for (int i = 0; i <= std::lround((axes.high - axes.low) / axes.spacing); ++i) {
    const double loss = axes.low + i * axes.spacing;
    const std::string label = axes.high < 1e5 ? fmt::format("{:.{}f}", loss, decimals) : fmt::format("{:.2g}", loss);
    svg += fmt::format(R"(<line class="grid" x1="{0}" x2="{1}" y1="{2:.1f}" y2="{2:.1f}"/>)"
                       R"(<text x="{3}" y="{4:.1f}" text-anchor="end">{5}</text>)",
                       kLeft, kRight, axes.y(loss), kLeft - 10, axes.y(loss) + 4, label);
    svg += '\n';
  }
  const double spacing = std::max(tick_spacing(axes.steps, 8), 1.0);
  for (int i = 0; i * spacing <= axes.steps; ++i) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.0f}</text>)", axes.x(i * spacing),
                       kBottom + 22, i * spacing);
    svg += '\n';
  }
  return svg;
}

/// A centred moving mean, which narrows towards the start so as to follow the first steep fall.
std::vector<LossPoint> smooth(std::span<const LossPoint> points) {
  std::vector<LossPoint> smoothed;
  for (size_t i = 0; i < points.size(); ++i) {
    const size_t reach = std::min(points.size() / 60, i / 4);
    const auto window = points.subspan(i - reach, std::min(2 * reach + 1, points.size() - (i - reach)));
    double sum = 0;
    for (const LossPoint& point : window) sum += point.loss;
    smoothed.push_back({points[i].step, sum / static_cast<double>(window.size())});
  }
  return smoothed;
}

std::string polyline(std::string_view style, std::span<const LossPoint> points, const Axes& axes) {
  std::string svg = fmt::format(R"(<polyline class="{}" points=")", style);
  for (const LossPoint& point : points) svg += fmt::format("{:.1f},{:.1f} ", axes.x(point.step), axes.y(point.loss));
  return svg + "\"/>\n";
}

std::string circle(std::string_view style, LossPoint point, int radius, const Axes& axes) {
  return fmt::format("<circle class=\"{}\" cx=\"{:.1f}\" cy=\"{:.1f}\" r=\"{}\"/>\n", style, axes.x(point.step),
                     axes.y(point.loss), radius);
}

}  // namespace

void LossCurve::add(int64_t step, double loss) {
  if (!std::isfinite(loss)) return;
  if (room_ == 0 && points_.size() == kMaxPoints) {
    for (size_t i = 0; i < kMaxPoints / 2; ++i) {
      const LossPoint first = points_[2 * i];
      const LossPoint second = points_[2 * i + 1];
      points_[i] = {(first.step + second.step) / 2, (first.loss + second.loss) / 2};
    }
    points_.resize(kMaxPoints / 2);
    group_size_ *= 2;
  }
  if (room_ == 0) {
    points_.emplace_back();
    room_ = group_size_;
  }
  const auto count = static_cast<double>(group_size_ - --room_);
  LossPoint& mean = points_.back();
  mean.step += (static_cast<double>(step) - mean.step) / count;
  mean.loss += (loss - mean.loss) / count;
}

void LossChart::add_validation(int64_t step, double loss) {
  validation_.add(step, loss);
  if (std::isfinite(loss) && (!best_ || loss < best_->loss)) best_ = {static_cast<double>(step), loss};
}

std::string LossChart::svg(std::string_view title, int64_t steps) const {
  const Axes axes = fit_axes(training_.points(), validation_.points(), steps);
  std::string svg(kHead);
  if (!validation_.points().empty()) svg += kValidationKey;
  svg += fmt::format("<title>{0}</title>\n<text class=\"title\" x=\"{1}\" y=\"38\">{0}</text>\n", escape_xml(title),
                     kLeft);
  svg += fmt::format("<text x=\"{}\" y=\"61\">Loss in nats a token{}</text>\n", kLeft,
                     best_ ? fmt::format(" · best validation {:#.5g} at step {:.0f}", best_->loss, best_->step) : "");
  svg += grid(axes);
  svg += polyline("noise", training_.points(), axes);
  svg += polyline("training", smooth(training_.points()), axes);
  svg += polyline("validation", validation_.points(), axes);
  if (validation_.points().size() <= kMaxDots) {
    for (const LossPoint& point : validation_.points()) svg += circle("dot", point, 3, axes);
  }
  if (best_) svg += circle("best", *best_, 7, axes);
  return svg + "</svg>\n";
}

}  // namespace whelp
