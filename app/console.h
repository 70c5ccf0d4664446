#pragma once

#include <cstdint>
#include <cstdio>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>

#include "whelp/example.h"
#include "whelp/phrase.h"

namespace whelp::app {

/// Writes to standard output at once; on a terminal, harmlessly. Returns false if the reader has gone.
bool print_result(std::string_view text);
/// On one line. NaN becomes null, and invalid UTF-8 becomes U+FFFD.
bool print_json(const nlohmann::ordered_json& object);

// These write a line to standard error, harmlessly, and never fail.
void print_line(std::string_view text);
void print_notice(const Phrase& message);
void print_error(const Phrase& message);
/// The same, but it leaves the line open for the user to type on.
void print_prompt(std::string_view text);

/// Each line with "masked" or "learned" in its margin, harmlessly, and in colour where the stream takes it.
void print_example(std::FILE* stream, std::span<const ExampleLine> lines);

/// With visible stand-ins for the control characters, other than line ends and tabs, that a terminal would obey.
std::string harmless(std::string_view text);

/// As in "1,115,394".
std::string with_commas(int64_t count);
/// As in "45.2k".
std::string abbreviated(double amount);
/// As in "1.25 GiB".
std::string memory_size(int64_t bytes);

}  // namespace whelp::app
