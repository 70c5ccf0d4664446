#include "train/config/settings_table.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/error.h"
#include "data/data_options.h"
#include "io/messages.h"
#include "text/unicode/utf8.h"
#include "train/config/architecture_settings.h"
#include "train/config/optimizer_settings.h"

namespace whelp {
namespace {

using Range = Setting::Range;

constexpr Range kCount{1, kMaxSteps};
constexpr Range kCountOrOff{0, kMaxSteps};
constexpr Range kShare{.low = 0, .high = 1, .open_high = true};
/// The device holds these in f32.
constexpr Range kMagnitude{0, 1e38};
constexpr Range kPositive{.low = 0, .high = 1e38, .open_low = true};

std::vector<std::string_view> optimizer_names() {
  std::vector<std::string_view> names;
  for (const OptimizerChoice& choice : optimizer_choices()) names.push_back(choice.name);
  return names;
}

std::vector<Setting> make_table() {
  using enum Setting::OnResume;
  using S = Settings;
  std::vector<Setting> table;
  const auto group = [&](std::string_view title, std::initializer_list<Setting> rows) {
    for (const Setting& row : rows) table.emplace_back(row).group = title;
  };
  const std::vector<std::string_view> formats{"float", "int8", "ternary", "binary"};
  // clang-format off
  group("Model", {
    {"model", &S::model, "A trained model's folder or hub name, or a preset, which starts from scratch", {1, 4096}},
    {"architecture", &S::architecture, "The kind of model, if --model does not say", {}, fixed, {"gpt2", "llama", "bdh"}},
    {"layers", &S::layers, "Blocks; those of BDH share their weights", {1, 256}},
    {"heads", &S::heads, "Attention heads; in GPT-2 and Llama they must divide the width", {1, 1024}},
    {"width", &S::width, "Size of the residual stream", {1, 65536}},
    {"context", &S::context, "Tokens in a sequence", {1, 1 << 20}},
    {"dropout", &S::dropout, "Share of the activations that training drops", kShare}});
  group(kLlamaGroup, {
    {"key_heads", &S::key_heads, "Heads of keys and values, which must divide heads; by default as many", {1, 1024}},
    {"hidden", &S::hidden, "Size of the gated layer; by default about 8/3 of the width", {1, 1 << 20}}});
  group(kBdhGroup, {
    {"neurons", &S::neurons, "Neurons in each head; an even number", {2, 1 << 20}},
    {"quant", &S::quant, "Format that the three neuron matrices are trained for", {}, fixed, formats},
    {"quant_encoder", &S::quant_encoder, "In place of quant for the encoder", {}, fixed, formats},
    {"quant_encoder_v", &S::quant_encoder_v, "In place of quant for encoder_v", {}, fixed, formats},
    {"quant_decoder", &S::quant_decoder, "In place of quant for the decoder", {}, fixed, formats},
    {"quant_activations", &S::quant_activations, "Of low-bit products; unsigned is for the decoder's input alone", {},
     fixed, {"int8", "int4", "unsigned"}},
    {"master_gradient", &S::master_gradient, "Pass gradients back through the float weights, not their codes"},
    {"carry_state", &S::carry_state, "Take each sequence in chunks, so that memory does not grow with the context"},
    {"chunk", &S::chunk, "Tokens in a chunk; by default the most, up to 256, that divide the context", {1, 1 << 20}},
    {"state", &S::state, "Format of the state between chunks", {}, fixed, {"f32", "int8"}}});
  group("LoRA", {
    {"lora", &S::lora, "Freeze the model and train an adapter of this rank; 0 trains all the weights", {0, 4096}},
    {"lora_alpha", &S::lora_alpha, "The adapter is scaled by this over its rank; by default twice the rank",
     {.low = 0, .high = 1e9, .open_low = true}},
    {"lora_modules", &S::lora_modules, "Matrices to adapt, as in q_proj,v_proj; by default all in the blocks",
     {1, 65536}}});
  group("Data", {
    {"tokenizer", &S::tokenizer, "char, byte, or bpe:N to learn N tokens; by default the model's", {1, 64}},
    {"format", &S::format, "Of the files", {}, free, {kDataFormats.begin(), kDataFormats.end()}},
    {"encoding", &S::encoding, "Of the files: utf-8, utf-16le, utf-16be, windows-1252 or latin-1", {}, free},
    {"raw", &S::raw, "Keep byte-order marks and line ends as they are", {}, free},
    {"split_special_tokens", &S::split_special_tokens, "Keep text that spells a special token as text", {}, free},
    {"columns", &S::columns, "Which columns of the rows to read, as in prompt=question,completion=answer", {1, 4096},
     free},
    {"system", &S::system, "A system message for each row that has none", {1, 1 << 20}, free},
    {"chat_template", &S::chat_template, "A Jinja file in place of the model's template; none leaves prompts bare",
     {1, 4096}, free},
    {"template_date", &S::template_date, "The day that a chat template prints; by default the run's first", {10, 10}},
    {"pack", &S::pack, "Put several rows in a sequence, where they do not see each other"},
    {"val", &S::val, "What to validate on, in place of a data set's own split: a share, a file or a folder", {1, 4096}}});
  group("Length", {
    {"steps", &S::steps, "Updates of the weights", kCount, free},
    {"epochs", &S::epochs, "In place of steps: passes over the training data", kPositive, free},
    {"batch_size", &S::batch_size, "Sequences that the device takes at once", {1, 1 << 20}},
    {"grad_accum", &S::grad_accum, "Batches whose gradients add up to one step", {1, 1 << 16}},
    {"seed", &S::seed, "Of the first weights, the batches, dropout and the samples", {0, 0x1p63}}});
  group("Optimizer", {
    {"optimizer", &S::optimizer, "The update rule", {}, fixed, optimizer_names()},
    {"lr", &S::lr, "Learning rate after the warm-up", kPositive},
    {"min_lr", &S::min_lr, "Where the rate's decay ends; by default a tenth of lr", kMagnitude},
    {"warmup", &S::warmup, "Steps over which the rate rises to lr", kCountOrOff},
    {"schedule", &S::schedule, "How the rate decays", {}, fixed, {"constant", "cosine", "linear"}},
    {"weight_decay", &S::weight_decay, "Decay of the matrices", kMagnitude},
    {"decay_vectors", &S::decay_vectors, "Decay biases and the weights of norms too"},
    {"clip", &S::clip, "Largest norm of a step's gradient; 0 turns clipping off", kMagnitude},
    {"beta1", &S::beta1, "Decay of the mean gradient", kShare},
    {"beta2", &S::beta2, "Decay of the mean squared gradient", kShare},
    {"epsilon", &S::epsilon, "Added to the root that divides the gradient", {1e-30, 1e30}},
    {"raw_epsilon", &S::raw_epsilon, "Add epsilon before the root's bias is corrected"},
    {"momentum", &S::momentum, "Share of the last direction that is kept", kShare},
    {"dampening", &S::dampening, "Share of a gradient that the momentum leaves out", kShare},
    {"nesterov", &S::nesterov, "Look ahead along the momentum; --nesterov=false turns it off"},
    {"ns_steps", &S::ns_steps, "Newton-Schulz iterations", {1, 99}},
    {"adamw_lr", &S::adamw_lr, "In place of lr for embeddings and vectors, which AdamW updates", kMagnitude}});
  group("Along the way", {
    {"eval_every", &S::eval_every, "Steps between validations", kCount},
    {"eval_tokens", &S::eval_tokens, "Most tokens that a validation scores; 0 means all", {0, 1e15}},
    {"keep", &S::keep, "Which validated model --out holds", {}, fixed, {"best", "last"}},
    {"patience", &S::patience, "Stop after this many validations with no new best; 0 means never", kCountOrOff, free},
    {"save_every", &S::save_every, "Steps between checkpoints; 0 saves only at the end", kCountOrOff, free},
    {"sample_every", &S::sample_every, "Steps between samples; 0 means none", kCountOrOff, free},
    {"sample_tokens", &S::sample_tokens, "Tokens in a sample", {1, 100'000}, free},
    {"sample_prompt", &S::sample_prompt, "The text that samples continue; on chats, a user's message", {0, 1000}, free}});
  group("Device", {
    {"device", &S::device, "auto, cpu, cuda[:N], webgpu[:N] or reference", {}, free},
    {"precision", &S::precision, "auto, f32, bf16, f16 or fp8", {}, free},
    {"loss_scale", &S::loss_scale, "In f16: the first loss scale, which an overflow halves", {1, 0x1p24}, free},
    {"loss_scale_interval", &S::loss_scale_interval, "In f16: steps with no overflow that double it", kCount, free},
    {"threads", &S::threads, "CPU threads; 0 means all cores", {0, 1024}, free},
    {"max_memory", &S::max_memory, "GiB of the device's memory to stay within; 0 means no cap", {0, 1e6}, free},
    {"recompute", &S::recompute, "Gradient checkpointing for every block, not only as memory demands", {}, free},
    {"deterministic", &S::deterministic, "Give the same bits on every run, at some cost in speed on a GPU", {}, free},
    {"portable", &S::portable, "Leave out the kernels for particular chips", {}, free}});
  // clang-format on
  return table;
}

bool holds(const Range& range, double value) {
  return (range.open_low ? value > range.low : value >= range.low) &&
         (range.open_high ? value < range.high : value <= range.high);
}

/// Completes "must be ".
std::string expectation(const Setting& setting) {
  const Range& range = setting.range;
  switch (setting.type()) {
    case SettingType::boolean: return "true or false";
    case SettingType::integer:
      return range.high > 1e18 ? fmt::format("a whole number from {} up", range.low)
                               : fmt::format("a whole number from {} to {}", range.low, range.high);
    case SettingType::number:
      return fmt::format("a number {} {} and {} {}", range.open_low ? "above" : "of at least", range.low,
                         range.open_high ? "below" : "at most", range.high);
    case SettingType::text: break;
  }
  if (!setting.choices.empty()) return fmt::format("{}", fmt::join(setting.choices, " or "));
  return fmt::format("UTF-8 text of {} to {} bytes", range.low, range.high);
}

/// Widens an integer to a number. `val` is text, since it may be a path, but takes a number too.
SettingValue coerce(const Setting& setting, SettingValue value) {
  const bool is_val = setting.name == "val";
  if (const auto* integer = std::get_if<int64_t>(&value);
      integer && (is_val || setting.type() == SettingType::number)) {
    value = static_cast<double>(*integer);
  }
  if (const auto* number = std::get_if<double>(&value); number && is_val) value = fmt::to_string(*number);
  return value;
}

bool accepts(const Setting& setting, const SettingValue& value) {
  if (value.index() != setting.field.index()) return false;
  if (const auto* integer = std::get_if<int64_t>(&value)) return holds(setting.range, static_cast<double>(*integer));
  if (const auto* number = std::get_if<double>(&value)) return holds(setting.range, *number);
  if (const auto* text = std::get_if<std::string>(&value)) {
    const bool is_defined = setting.name == "architecture" && text->starts_with(kDefinedPrefix);
    if (!setting.choices.empty() && !is_defined) return std::ranges::count(setting.choices, *text) > 0;
    return holds(setting.range, static_cast<double>(text->size())) && !find_invalid_utf8(*text);
  }
  return true;
}

}  // namespace

SettingValue Setting::get(const Settings& settings) const {
  return std::visit([&](auto member) { return SettingValue(settings.*member); }, field);
}

void Setting::set(Settings& settings, const SettingValue& value) const {
  std::visit([&]<typename T>(T Settings::* member) { settings.*member = std::get<T>(value); }, field);
}

std::span<const Setting> settings_table() {
  static const std::vector<Setting> table = make_table();
  return table;
}

SettingValues check_settings(const SettingValues& values, std::string_view where) {
  const std::span<const Setting> table = settings_table();
  SettingValues checked;
  for (const auto& [given_name, given_value] : values) {
    std::string name = given_name;
    std::ranges::replace(name, '-', '_');
    const auto setting = std::ranges::find(table, name, &Setting::name);
    if (setting == table.end()) {
      refuse("{}there is no setting {}; `whelp train --help` lists them", where, quote(given_name));
    }
    const SettingValue value = coerce(*setting, given_value);
    if (!accepts(*setting, value)) {
      refuse("{}{} must be {}, not {}", where, given_name, expectation(*setting), describe(value));
    }
    if (!checked.emplace(name, value).second) refuse("{}{} is set twice", where, name);
  }
  if (checked.contains("steps") && checked.contains("epochs")) refuse("{}set steps or epochs, not both", where);
  return checked;
}

SettingValues values_of(const Settings& settings) {
  SettingValues values;
  for (const Setting& setting : settings_table()) {
    const SettingValue value = setting.get(settings);
    // One that is unset has a value that cannot be given.
    if (!is_foreign_group(setting.group, settings) && accepts(setting, value)) values.emplace(setting.name, value);
  }
  std::erase_if(values, [&](const auto& entry) { return lacks(optimizer_choice(settings.optimizer), entry.first); });
  values.erase(settings.epochs > 0 ? "steps" : "epochs");
  return values;
}

std::string describe(const SettingValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) return quote(*text);
  const std::string text = std::visit([](const auto& other) { return fmt::to_string(other); }, value);
  const bool looks_whole = text.find_first_not_of("-0123456789") == std::string::npos;
  return std::holds_alternative<double>(value) && looks_whole ? text + ".0" : text;
}

}  // namespace whelp
