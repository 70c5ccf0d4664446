#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "train/step/step.h"
#include "whelp/train.h"

namespace whelp {

constexpr int64_t kMaxSteps = 1'000'000'000;
/// `tokenizer` is this and a number of tokens, for a vocabulary that is learned from the data.
constexpr std::string_view kLearnedPrefix = "bpe:";

/// `architecture` is this and a model_type, in a run that has a Definition.
constexpr std::string_view kDefinedPrefix = "defined:";

/// Everything that can be set about a run. The table in settings_table.cpp gives each field's meaning and range.
struct Settings {
  std::string model;
  std::string architecture = "gpt2";
  int64_t layers = 1;
  int64_t heads = 1;
  int64_t width = 1;
  int64_t context = 1;
  double dropout = 0;

  /// Both are 0 unless the model is a Llama.
  int64_t key_heads = 0;
  int64_t hidden = 0;

  int64_t neurons = 0;
  std::string quant = "float";
  /// Each of these three is empty where `quant` holds.
  std::string quant_encoder;
  std::string quant_encoder_v;
  std::string quant_decoder;
  std::string quant_activations = "int8";
  bool master_gradient = false;
  bool carry_state = false;
  /// 0 unless the state is carried.
  int64_t chunk = 0;
  std::string state = "f32";

  /// LoRA's rank, or 0 for all the weights to train. The other two are unset without it.
  int64_t lora = 0;
  double lora_alpha = 0;
  std::string lora_modules;

  std::string tokenizer = "char";
  std::string format = "auto";
  std::string encoding;
  bool raw = false;
  bool split_special_tokens = false;
  std::string columns;
  std::string system;
  /// A path, kNoChatTemplate, or empty for the model's own.
  std::string chat_template;
  /// Empty until the run has begun.
  std::string template_date;
  bool pack = true;
  std::string val = "0.1";

  int64_t steps = 1;
  /// 0 when `steps` counts.
  double epochs = 0;
  int64_t batch_size = 1;
  int64_t grad_accum = 1;
  int64_t seed = 1;

  std::string optimizer = "adamw";
  double lr = 1e-3;
  double min_lr = 1e-4;
  int64_t warmup = 0;
  std::string schedule = "cosine";
  double weight_decay = 0;
  bool decay_vectors = false;
  double clip = 1;

  // The defaults of these, of the rate and of the decay are in optimizer_settings.cpp.
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  bool raw_epsilon = false;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  int64_t ns_steps = 0;
  double adamw_lr = 0;

  int64_t eval_every = 250;
  int64_t eval_tokens = 1'000'000;
  std::string keep = "best";
  int64_t patience = 0;
  int64_t save_every = 250;
  int64_t sample_every = 500;
  int64_t sample_tokens = 200;
  std::string sample_prompt;

  std::string device = "auto";
  std::string precision = "auto";
  double loss_scale = LossScaling{}.initial_scale;
  int64_t loss_scale_interval = LossScaling{}.growth_interval;
  int64_t threads = 0;
  double max_memory = 0;
  bool recompute = false;
  bool deterministic = false;
  bool portable = false;

  [[nodiscard]] bool is_bdh() const { return architecture == "bdh"; }
  [[nodiscard]] bool is_llama() const { return architecture == "llama"; }
  [[nodiscard]] bool is_defined() const { return architecture.starts_with(kDefinedPrefix); }
  /// As against a preset, which starts from random weights.
  [[nodiscard]] bool has_base() const;
  [[nodiscard]] int64_t sequences_per_step() const { return batch_size * grad_accum; }
  [[nodiscard]] int64_t tokens_per_step() const { return sequences_per_step() * context; }
};

/// Lays checked values over others. `steps` and `epochs` displace each other.
SettingValues overlay(SettingValues under, const SettingValues& over);

/// The one that checked values name, or else the default.
std::string architecture_in(const SettingValues& values);

/// Checked values over the defaults, some of which are the optimizer's. Refuses values that contradict each other.
Settings settings_from(const SettingValues& given);

/// A preset's settings, with any others on top, `model` too. Refuses an unknown preset, listing those that exist.
Settings preset_settings(std::string_view name, const SettingValues& overrides = {});
/// The number of tokens with which a preset is timed. On text, a model has its tokenizer's.
int64_t preset_vocabulary(std::string_view name);

/// The share of the text that `val` holds out, unless it is a path.
std::optional<double> validation_share(std::string_view val);

StepConfig make_step_config(const Settings& settings, Precision precision);

}  // namespace whelp
