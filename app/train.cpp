#include "whelp/train.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"
#include "progress.h"
#include "system.h"

namespace whelp::app {
namespace {

std::string flag_name(std::string setting) {
  std::ranges::replace(setting, '_', '-');
  return setting;
}

std::string placeholder(SettingType type) {
  switch (type) {
    case SettingType::integer: return "N";
    case SettingType::number: return "X";
    case SettingType::text: return "TEXT";
    case SettingType::boolean: break;
  }
  return "";
}

SettingValue given_value(const Arguments& arguments, const std::string& flag, SettingType type) {
  switch (type) {
    case SettingType::integer: return arguments.integer(flag).value_or(0);
    case SettingType::number: return arguments.number(flag).value_or(0);
    case SettingType::text: return arguments.text(flag).value_or("");
    case SettingType::boolean: break;
  }
  return arguments.on(flag);
}

/// Words that mean the same as those that were typed.
std::vector<std::string> retype(const Arguments& arguments) {
  std::vector<std::string> words{"train"};
  for (const Flag& flag : train_command().flags) {
    for (const std::string& value : arguments.list(flag.name))
      words.push_back(fmt::format("--{}={}", flag.name, value));
  }
  words.emplace_back("--");
  for (const std::string& path : arguments.list("DATA")) words.push_back(path);
  return words;
}

TrainOptions train_options(const Arguments& arguments) {
  const std::vector<std::string> data = arguments.list("DATA");
  TrainOptions options{.data = {data.begin(), data.end()},
                       .config = arguments.path("config").value_or(""),
                       .resume = arguments.on("resume"),
                       .local_ranks = {arguments.integer("devices").value_or(1), retype(arguments)}};
  if (const auto out = arguments.path("out")) options.out = *out;
  for (const SettingInfo& setting : training_settings()) {
    const std::string flag = flag_name(setting.name);
    if (arguments.text(flag)) options.settings[flag] = given_value(arguments, flag, setting.type);
  }
  return options;
}

std::string describe(const TrainPlan& plan) {
  const std::string ranks = plan.ranks > 1 ? fmt::format("{} ranks x ", plan.ranks) : "";
  const std::string accumulation = plan.grad_accum > 1 ? fmt::format("{} x ", plan.grad_accum) : "";
  const std::string quant = plan.quant.empty() ? "" : ", " + plan.quant;
  const std::string chunks = plan.chunk > 0 ? fmt::format(", in chunks of {}", plan.chunk) : "";
  std::string parameters = with_commas(plan.parameters) + " parameters";
  if (plan.trainable_parameters < plan.parameters)
    parameters += fmt::format(", {} of them trained", with_commas(plan.trainable_parameters));
  const std::string answers = plan.padding ? fmt::format(" ({} scored)", with_commas(plan.scored_tokens)) : "";
  const std::string rows =
      plan.padding ? fmt::format(": {:.3g} epochs, {:.1f}% padding", plan.epochs, 100 * *plan.padding) : "";
  return fmt::format(
      "model   {}, {}{}\n"
      "{}    {} tokens to train on{}, {} to validate, {} in the vocabulary\n"
      "steps   {} of {}{} x {} tokens{}{}\n"
      "memory  {} of {} on {}, in {}",
      plan.model, parameters, quant, plan.padding ? "rows" : "text", with_commas(plan.train_tokens), answers,
      with_commas(plan.val_tokens), with_commas(plan.vocabulary), with_commas(plan.steps), ranks + accumulation,
      plan.batch_size, plan.context, chunks, rows, memory_size(plan.memory.total), memory_size(plan.memory.available),
      plan.device, plan.precision);
}

void print_plan(const TrainPlan& plan, bool json) {
  const TrainMemory& memory = plan.memory;
  const std::vector<std::pair<std::string, int64_t>> kinds{{"weights", memory.weights},
                                                           {"gradients", memory.gradients},
                                                           {"optimizer", memory.optimizer},
                                                           {"activations", memory.activations}};
  if (!json) {
    std::string text = describe(plan) + '\n';
    for (const auto& [kind, bytes] : kinds) text += fmt::format("        {:<12}{:>12}\n", kind, memory_size(bytes));
    print_result(text);
    return;
  }
  nlohmann::ordered_json bytes_by_kind{{"total", memory.total}, {"available", memory.available}};
  for (const auto& [kind, bytes] : kinds) bytes_by_kind[kind] = bytes;
  nlohmann::ordered_json object{
      {"model", plan.model},           {"device", plan.device},         {"precision", plan.precision},
      {"parameters", plan.parameters}, {"vocabulary", plan.vocabulary}, {"train_tokens", plan.train_tokens},
      {"val_tokens", plan.val_tokens}, {"steps", plan.steps},           {"context", plan.context},
      {"batch_size", plan.batch_size}, {"grad_accum", plan.grad_accum}, {"memory_bytes", bytes_by_kind}};
  if (plan.trainable_parameters < plan.parameters) object["trainable_parameters"] = plan.trainable_parameters;
  if (plan.padding) object.update({{"scored_tokens", plan.scored_tokens}, {"padding", *plan.padding}});
  if (!plan.quant.empty()) object["quant"] = plan.quant;
  if (plan.chunk > 0) object["chunk"] = plan.chunk;
  if (plan.ranks > 1) object["ranks"] = plan.ranks;
  if (plan.recomputed_blocks > 0) object["recomputed_blocks"] = plan.recomputed_blocks;
  if (memory.offloaded > 0) object["offloaded_bytes"] = memory.offloaded;
  print_json(object);
}

/// Indented, so that a sample cannot pass for one of whelp's own lines.
std::string set_apart(std::string_view sample) {
  std::string text = "\n    ";
  for (const char letter : sample) text += letter == '\n' ? "\n    " : std::string(1, letter);
  return text + '\n';
}

TrainCallbacks callbacks_before_start(ProgressDisplay& display) {
  return {.on_notice = [&](std::string_view notice) { display.print(fmt::format("note: {}", notice)); },
          .on_download = [&](std::string_view file, int64_t bytes,
                             int64_t total) { display.download(file, bytes, total); }};
}

TrainPlan plan_with_display(const TrainOptions& options) {
  ProgressDisplay display;
  return plan_training(options, callbacks_before_start(display));
}

/// With no rows held out, it says nothing about new ones.
std::string describe_loss(double loss, const TrainPlan& plan) {
  return fmt::format("{} {:#.5g}", plan.val_tokens > 0 ? "validation loss" : "loss on the training rows", loss);
}

std::pair<TrainPlan, TrainResult> train_with_display(const TrainOptions& options) {
  ProgressDisplay display;
  TrainPlan plan;
  TrainCallbacks callbacks = callbacks_before_start(display);
  callbacks.on_start = [&](const TrainPlan& started) {
    defer_interrupts();
    plan = started;
    display.start(plan.steps);
    display.print(describe(plan));
  };
  callbacks.on_step = [&](const TrainProgress& progress) { display.update(progress); };
  callbacks.on_validation = [&](const Validation& validation) {
    display.print(fmt::format("{}  {}{}", display.label(validation.step), describe_loss(validation.loss, plan),
                              validation.best && !plan.keeps_last ? "  best" : ""));
  };
  callbacks.on_sample = [&](int64_t step, std::string_view text) {
    display.print(fmt::format("{}  sample\n{}", display.label(step), set_apart(text)));
  };
  callbacks.should_stop = interrupted;
  callbacks.validation_awaits_model = false;
  const TrainResult result = train(options, callbacks);
  return {plan, result};
}

/// Rank 0 speaks for the run, so the others print only an error that it cannot know of.
ExitStatus follow(const TrainOptions& options, bool dry_run) {
  defer_interrupts();
  try {
    if (!dry_run) return train(options, {.should_stop = interrupted}).interrupted ? kInterrupted : kDone;
    plan_training(options);
    return kDone;
  } catch (const RelayedError& error) {
    return error.is_input_error ? kBadInput : kFailed;
  } catch (const Error&) {
    if (!interrupted()) throw;
    return kInterrupted;
  }
}

ExitStatus run_train(const Arguments& arguments) {
  const TrainOptions options = train_options(arguments);
  if (own_rank() > 0) return follow(options, arguments.on("dry-run"));
  const bool json = arguments.on("json");
  if (arguments.on("dry-run")) {
    print_plan(plan_with_display(options), json);
    return kDone;
  }

  const auto [plan, result] = train_with_display(options);
  if (plan.steps == 0) return kInterrupted;  // another rank was, before the start
  if (result.interrupted)
    print_notice(fmt::format("interrupted and saved after step {}; --resume continues the run", result.steps));
  if (json) {
    nlohmann::ordered_json object{{"steps", result.steps},
                                  {"train_loss", result.train_loss},
                                  {"best_val_loss", result.best_val_loss},
                                  {"tokens_per_s", result.tokens_per_s}};
    if (plan.padding) object["padding"] = *plan.padding;
    if (plan.ranks > 1) object["ranks"] = plan.ranks;
    print_json(object);
  } else if (std::isfinite(result.best_val_loss)) {
    print_result(fmt::format("{} holds the {} {}: {}, at step {} of {}\n", options.out.string(),
                             plan.keeps_last ? "last" : "best",
                             plan.trainable_parameters < plan.parameters ? "adapter" : "model",
                             describe_loss(result.best_val_loss, plan), result.best_step, result.steps));
  }
  return result.interrupted ? kInterrupted : kDone;
}

}  // namespace

Command train_command() {
  std::vector<Flag> flags{
      {"out", "FOLDER",
       fmt::format("A new folder for the best model and the run's records [{}]", TrainOptions{}.out.string())},
      {"config", "FILE", "TOML settings, named as the flags below; flags override it, and it overrides the preset"},
      {"resume", "", "Continue the run in --out, with its settings and data, or start it if there is none"},
      {"dry-run", "", "Print the parameters and the memory needed, and write nothing"},
      {"devices", "N",
       "Share each step among N processes on this machine, one for each GPU; the batch stays the total"}};
  for (const SettingInfo& setting : training_settings()) {
    flags.push_back({flag_name(setting.name), placeholder(setting.type), setting.help, setting.group});
  }
  return {.name = "train",
          .summary = "Train a model, or fine-tune one",
          .positionals = {{"DATA", "Files of text, rows or tokens, folders, or - for standard input", false, true}},
          .flags = flags,
          .examples = {"whelp train shakespeare.txt --model gpt2-char --out run",
                       "whelp train chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --lora 16 --out run",
                       "whelp train notes/ --layers 2 --width 64 --epochs 3 --out small",
                       "whelp train shakespeare.txt --model bdh-tiny --out float",
                       "whelp train shakespeare.txt --model float --quant ternary --out ternary",
                       "whelp train --out run --resume"},
          .run = run_train};
}

}  // namespace whelp::app
