#include "generation_flags.h"

#include <fmt/format.h>

namespace whelp::app {

std::vector<Flag> with_model_flags(std::vector<Flag> flags) {
  flags.insert(flags.end(),
               {{"quant", "FORMAT", "Quantize the matrices as they are loaded: int8, or blocks such as q4_k_m"},
                {"state", "NAME", "f32, or int8 to pack the recurrent state [f32]", kRecurrentGroup},
                {"dense", "", "Read every neuron, and not only those that fire: slower, as a check", kRecurrentGroup}});
  return flags;
}

ModelOptions model_options(const Arguments& arguments) {
  return {.quant = arguments.text("quant").value_or(""),
          .state = arguments.text("state").value_or(""),
          .dense = arguments.on("dense")};
}

std::vector<Flag> with_sampling_flags(std::vector<Flag> flags) {
  const GenerateOptions defaults;
  const std::string group = "Sampling";
  flags.insert(
      flags.end(),
      {{"max-tokens", "N", fmt::format("The most tokens to generate [{}]", defaults.max_tokens), group},
       {"temperature", "X",
        fmt::format("Higher is more varied; 0 is greedy [the model's, or {}]", GenerateOptions::kUsualTemperature),
        group},
       {"top-k", "N", "Sample among this many of the most probable tokens; 0 means all [the model's, or 0]", group},
       {"top-p", "X", "Nucleus sampling: the fewest tokens whose probabilities add up to this [the model's, or 1]",
        group},
       {"min-p", "X", "Leave out tokens below this fraction of the highest probability [the model's, or 0]", group},
       {"repetition-penalty", "X", "Above 1, make tokens that the text has less likely [the model's, or 1]", group},
       {"seed", "N", "The same seed gives the same text [a fresh one, which --json reports]", group},
       {"stop", "TEXT", "End just before this text; may be given more than once", group},
       {"no-restart", "", "Keep the state past the context that the model was trained with", kRecurrentGroup}});
  return flags;
}

GenerateOptions sampling_options(const Arguments& arguments) {
  const std::optional<int64_t> seed = arguments.integer("seed");
  if (seed && *seed < 0) throw InputError(fmt::format("--seed takes a whole number from 0 up, not {}", *seed));
  return {.max_tokens = arguments.integer("max-tokens").value_or(GenerateOptions().max_tokens),
          .temperature = arguments.number("temperature"),
          .top_k = arguments.integer("top-k"),
          .top_p = arguments.number("top-p"),
          .min_p = arguments.number("min-p"),
          .repetition_penalty = arguments.number("repetition-penalty"),
          .seed = seed,
          .stop = arguments.list("stop"),
          .restart = !arguments.on("no-restart")};
}

std::string_view finish_reason(Finish finish) {
  return finish == Finish::max_tokens || finish == Finish::context_full ? "length" : "stop";
}

}  // namespace whelp::app
