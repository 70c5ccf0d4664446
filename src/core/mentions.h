#pragma once

#include <fmt/format.h>

#include <concepts>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "core/phrase.h"

// The engine spells no flag and no keyword. It mentions them, in the arguments of refuse, fail, notify and phrase:
//
//                                                command line             Python
//   option("batch_size")                         --batch-size             `batch_size`
//   option("lora", 16)                           --lora 16                lora=16
//   option("lora", Placeholder{"RANK"})          --lora RANK              lora=RANK
//   option("format", "hf")                       --format hf              format="hf"
//   option("pack", false)                        --pack=false             pack=False
//   command("export", {option("force", true)})   `whelp export --force`   whelp.export(..., force=True)

namespace whelp {

/// Stands for a value of the user's choice.
struct Placeholder {
  std::string_view name;
};

/// Any mention, with its plain spelling.
Phrase phrase_of(Mention mention);

Phrase option(std::string_view name);
Phrase option(std::string_view name, std::string_view text);
Phrase option(std::string_view name, Placeholder placeholder);
/// With a number, or with a bool for a switch.
template <typename T>
  requires std::is_arithmetic_v<T>
Phrase option(std::string_view name, T value) {
  if constexpr (std::same_as<T, bool>) {
    return phrase_of(OptionMention{std::string(name), value ? OptionMention::Form::on : OptionMention::Form::off});
  } else {
    return option(name, Placeholder{fmt::to_string(value)});
  }
}

/// Each of the `options` is what option() returns.
Phrase command(std::string_view name, std::initializer_list<Phrase> options = {});
/// With a path as its first argument.
Phrase command(std::string_view name, std::string_view path, std::initializer_list<Phrase> options);

/// "DATA" on the command line.
Phrase data_argument();
/// "files, folders, or - for standard input" there.
Phrase data_sources();
/// "command" there, as in "the same command resumes it".
Phrase invocation();

Phrase joined(std::span<const Phrase> phrases, std::string_view separator);

/// As bytes, for another process or a file. A phrase that mentions nothing is almost always its own text.
std::string serialize(const Phrase& phrase);
/// Takes bytes that serialize() did not write, or that were cut short, for plain text.
Phrase deserialize_phrase(std::string_view bytes);

}  // namespace whelp
