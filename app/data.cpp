#include "whelp/data.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"
#include "progress.h"
#include "setting_flags.h"

namespace whelp::app {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kLongestBar = 40;

Json to_json(const DataReport& report) {
  Json rows = Json::array();
  for (const Example& row : report.rows) {
    rows.push_back({{"ids", row.ids}, {"labels", row.labels}, {"cut_tokens", row.cut_tokens}});
  }
  Json lengths = Json::array();
  for (const LengthBin& bin : report.lengths) {
    lengths.push_back(
        {{"least_tokens", bin.least_tokens}, {"most_tokens", bin.most_tokens}, {"examples", bin.examples}});
  }
  const DataCounts& all = report.counts;
  const Json counts{{"rows", all.rows},     {"examples", all.examples},     {"skipped", all.skipped},
                    {"cut", all.cut},       {"duplicates", all.duplicates}, {"held_out", all.held_out},
                    {"tokens", all.tokens}, {"labels", all.labels}};
  return {{"rows", rows}, {"counts", counts}, {"context", report.context}, {"lengths", lengths}};
}

void print_examples(const DataReport& report) {
  for (int64_t number = 1; const Example& row : report.rows) {
    const auto labels = std::ssize(row.labels) - std::ranges::count(row.labels, kMaskedLabel);
    std::string title = fmt::format("{} {}: {} tokens, {} learned", report.counts.rows > 0 ? "example" : "window",
                                    number++, with_commas(std::ssize(row.ids)), with_commas(labels));
    if (row.cut_tokens > 0) title += fmt::format(", {} more cut off", with_commas(row.cut_tokens));
    print_result(title + (labels == 0 ? ", so it is skipped\n" : "\n"));
    print_example(stdout, row.lines);
    print_result("\n");
  }
}

std::string describe_counts(const DataReport& report) {
  const DataCounts& counts = report.counts;
  std::string text;
  const auto add = [&](std::string_view name, int64_t count) {
    text += fmt::format("{:<12}{:>13}\n", name, with_commas(count));
  };
  if (counts.rows > 0) {
    add("rows", counts.rows);
    add("examples", counts.examples);
    add("skipped", counts.skipped);
    add("cut", counts.cut);
    add("duplicates", counts.duplicates);
    add("held out", counts.held_out);
  }
  add("tokens", counts.tokens);
  add("labels", counts.labels);
  add("context", report.context);
  return text;
}

std::string describe_lengths(const std::vector<LengthBin>& bins) {
  if (bins.empty()) return "";
  const int64_t most = std::ranges::max(bins, {}, &LengthBin::examples).examples;
  std::string text = "\nexamples by their length in tokens\n";
  for (const auto& [least_tokens, most_tokens, examples] : bins) {
    const std::string bar((examples * kLongestBar + most - 1) / most, '#');
    text += fmt::format("{:>7} to {:<7}{:>11}{}\n", with_commas(least_tokens), with_commas(most_tokens),
                        with_commas(examples), bar.empty() ? "" : "  " + bar);
  }
  return text;
}

ExitStatus run_data(const Arguments& arguments) {
  const std::vector<std::string> data = arguments.list("DATA");
  DataReportOptions options{{data.begin(), data.end()}, given_settings(arguments, data_settings())};
  options.limit = arguments.integer("limit").value_or(options.limit);
  ProgressDisplay display;
  const DataReport report = report_data(options, display.preparation_callbacks());
  display.hide();
  if (arguments.on("json")) {
    print_json(to_json(report));
  } else {
    print_examples(report);
    print_result(describe_counts(report) + describe_lengths(report.lengths));
  }
  return kDone;
}

}  // namespace

Command data_command() {
  return {.name = "data",
          .summary = "Show data as a model will see it, with the loss mask",
          .positionals = {{.name = "DATA", .help = kDataHelp, .repeatable = true}},
          .flags = with_setting_flags({{"limit", "N", fmt::format("Rows to show [{}]", DataReportOptions{}.limit)}},
                                      data_settings()),
          .examples = {"whelp data chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct",
                       "whelp data faq.csv --model run --columns prompt=question,completion=answer --json"},
          .run = run_data};
}

}  // namespace whelp::app
