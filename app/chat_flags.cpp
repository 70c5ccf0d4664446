#include "chat_flags.h"

#include <fmt/format.h>

#include <fstream>
#include <nlohmann/json.hpp>

namespace whelp::app {
namespace {

/// Templates print a tool's keys in the order in which they were written.
using Json = nlohmann::ordered_json;

constexpr int kMostNesting = 64;
constexpr uintmax_t kMostToolBytes = 1 << 20;

Json parse(auto&& input, const std::string& source) {
  const auto limit_depth = [&](int depth, Json::parse_event_t, const Json&) {
    if (depth > kMostNesting) throw InputError(fmt::format("{} is nested more than {} deep", source, kMostNesting));
    return true;
  };
  try {
    return Json::parse(input, limit_depth);
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    const size_t start = cause.find(' ') + 1;
    throw InputError(fmt::format("{} is not valid JSON in UTF-8: {}", source,
                                 cause.substr(start, cause.find("; last read") - start)));
  }
}

Json read_tools(const std::filesystem::path& path) {
  const std::string source = fmt::format("--tools {:?}", path.string());
  std::ifstream file(path, std::ios::binary);
  if (std::error_code error; !file || std::filesystem::is_directory(path, error)) {
    throw InputError(fmt::format("cannot read {}; name a JSON file", source));
  }
  if (std::error_code no_size; std::filesystem::file_size(path, no_size) > kMostToolBytes && !no_size) {
    throw InputError(fmt::format("{} is larger than the limit of {} MiB", source, kMostToolBytes >> 20));
  }
  Json tools = parse(file, source);
  if (!tools.is_array()) throw InputError(fmt::format("{} must hold a list of tools, as in OpenAI's API", source));
  return tools;
}

}  // namespace

std::vector<Flag> with_chat_flags(std::vector<Flag> flags) {
  const std::string group = "Chat";
  flags.insert(flags.end(), {{"system", "TEXT", "A system message; by default the chat template's", group},
                             {"tools", "FILE", "A JSON list of the tools that the model may call", group},
                             {"chat-template-kwargs", "JSON",
                              R"(Variables for the template, as in {"enable_thinking": false})", group}});
  return flags;
}

void open_chat(GenerateOptions& options, const Arguments& arguments) {
  if (const std::optional system = arguments.text("system")) options.messages.push_back({"system", *system});
  Json variables = parse(arguments.text("chat-template-kwargs").value_or("{}"), "--chat-template-kwargs");
  if (!variables.is_object()) throw InputError("--chat-template-kwargs takes a JSON object");
  if (const std::optional tools = arguments.path("tools")) variables["tools"] = read_tools(*tools);
  if (!variables.empty()) options.template_variables_json = variables.dump();
}

}  // namespace whelp::app
