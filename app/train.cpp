#include "whelp/train.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "commands.h"
#include "console.h"
#include "progress.h"
#include "setting_flags.h"
#include "system.h"

namespace whelp::app {
namespace {

constexpr std::string_view kFirstRowTitle = "the first row, as the model sees it (`whelp data` shows more):";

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
  options.settings = given_settings(arguments, training_settings());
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
  const std::string answers = plan.padding ? fmt::format(" ({} with labels)", with_commas(plan.scored_tokens)) : "";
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
    print_result(plan.first_row.empty() ? text : fmt::format("{}{}\n", text, kFirstRowTitle));
    print_example(stdout, plan.first_row);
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

TrainPlan plan_with_display(const TrainOptions& options) {
  ProgressDisplay display;
  return plan_training(options, display.preparation_callbacks());
}

std::string describe_outcome(const TrainResult& result, const TrainPlan& plan) {
  if (plan.val_tokens == 0) {
    return fmt::format("from step {} of {}; the last training loss was {:#.5g}", result.best_step, result.steps,
                       result.train_loss);
  }
  return fmt::format("validation loss {:#.5g} (perplexity {:#.5g}), at step {} of {}", result.best_val_loss,
                     result.best_val_perplexity(), result.best_step, result.steps);
}

std::pair<TrainPlan, TrainResult> train_with_display(const TrainOptions& options) {
  ProgressDisplay display;
  TrainPlan plan;
  TrainCallbacks callbacks = display.preparation_callbacks();
  callbacks.on_start = [&](const TrainPlan& started) {
    defer_interrupts();
    plan = started;
    display.start(plan.steps);
    display.print(describe(plan));
    if (plan.first_row.empty()) return;
    display.print(kFirstRowTitle);
    print_example(stderr, plan.first_row);
  };
  callbacks.on_step = [&](const TrainProgress& progress) { display.update(progress); };
  callbacks.on_validation = [&](const Validation& validation) {
    display.print(fmt::format("{}  validation loss {:#.5g}  perplexity {:#.5g}{}", display.label(validation.step),
                              validation.loss, validation.perplexity(),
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
                                  {"tokens_per_s", result.tokens_per_s},
                                  {"best_val_perplexity", result.best_val_perplexity()}};
    if (plan.padding) object["padding"] = *plan.padding;
    if (plan.ranks > 1) object["ranks"] = plan.ranks;
    print_json(object);
  } else if (result.best_step > 0) {
    print_result(fmt::format("{} holds the {} {}: {}\n", options.out.string(), plan.keeps_last ? "last" : "best",
                             plan.trainable_parameters < plan.parameters ? "adapter" : "model",
                             describe_outcome(result, plan)));
  }
  return result.interrupted ? kInterrupted : kDone;
}

}  // namespace

Command train_command() {
  const std::vector<Flag> flags{
      {"out", "FOLDER",
       fmt::format("A new folder for the best model and the run's records [{}]", TrainOptions{}.out.string())},
      {"config", "FILE", "TOML settings, named as the flags below; flags override it, and it overrides the preset"},
      {"resume", "", "Continue the run in --out, with its settings and data, or start it if there is none"},
      {"dry-run", "", "Print the parameters and the memory needed, and write nothing"},
      {"devices", "N",
       "Share each step among N processes on this machine, one for each GPU; the batch stays the total"}};
  return {.name = "train",
          .summary = "Train a model, or fine-tune one",
          .positionals = {{"DATA", kDataHelp, false, true}},
          .flags = with_setting_flags(flags, training_settings()),
          .examples = {"whelp train shakespeare.txt --model gpt2-char --out run",
                       "whelp train chats.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --lora 16 --out run",
                       "whelp train notes/ --layers 2 --width 64 --epochs 3 --out small",
                       "whelp train shakespeare.txt --model bdh-tiny --out float",
                       "whelp train shakespeare.txt --model float --quant ternary --out ternary",
                       "whelp train --out run --resume"},
          .run = run_train};
}

}  // namespace whelp::app
