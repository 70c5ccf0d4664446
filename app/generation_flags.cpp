#include "generation_flags.h"

#include <fmt/format.h>

namespace whelp::app {

std::vector<Flag> with_model_flags(std::vector<Flag> flags) {
  flags.insert(flags.end(),
               {{"quant", "FORMAT", "int8: round the matrices to 8 bits as they are loaded"},
                {"state", "NAME", "f32, or int8 to pack the recurrent state [f32]", "BDH"},
                {"dense", "", "Read every neuron, and not only those that fire: slower, as a check", "BDH"}});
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
      {{"max-tokens", "N", fmt::format("The most tokens to draw [{}]", defaults.max_tokens), group},
       {"temperature", "X",
        fmt::format("Higher is more varied; 0 takes the likeliest token [{}]", defaults.temperature), group},
       {"top-k", "N", "Draw among this many of the likeliest tokens; 0 means all", group},
       {"top-p", "X", "Draw among the fewest tokens whose probabilities add up to this [1]", group},
       {"min-p", "X", "Draw among the tokens that are at least this share as likely as the likeliest [0]", group},
       {"repetition-penalty", "X", "Above 1, make the tokens that the text already has less likely [1]", group},
       {"seed", "N", "The same seed gives the same text [0]", group},
       {"stop", "TEXT", "End just before this text; may be given more than once", group},
       {"no-restart", "", "Keep the state past the context that the model was trained with", "BDH"}});
  return flags;
}

GenerateOptions sampling_options(const Arguments& arguments) {
  const int64_t seed = arguments.integer("seed").value_or(0);
  if (seed < 0) throw InputError(fmt::format("--seed takes a whole number from 0 up, not {}", seed));
  const GenerateOptions defaults;
  return {.max_tokens = arguments.integer("max-tokens").value_or(defaults.max_tokens),
          .temperature = arguments.number("temperature").value_or(defaults.temperature),
          .top_k = arguments.integer("top-k").value_or(defaults.top_k),
          .top_p = arguments.number("top-p").value_or(defaults.top_p),
          .min_p = arguments.number("min-p").value_or(defaults.min_p),
          .repetition_penalty = arguments.number("repetition-penalty").value_or(defaults.repetition_penalty),
          .seed = static_cast<uint64_t>(seed),
          .stop = arguments.list("stop"),
          .restart = !arguments.on("no-restart")};
}

}  // namespace whelp::app
