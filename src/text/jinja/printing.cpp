#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "text/jinja/conversion.h"

namespace whelp::jinja {
namespace {

std::string float_text(double number) {
  std::string text = fmt::format("{}", number);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

bool is_printable(char32_t letter) {
  if (letter < 0x80) return letter >= ' ' && letter != 0x7f;
  const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(letter));
  return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

/// Writes Python's `repr`, or JSON if it has a style.
class Printer {
 public:
  Printer(Text& out, const JsonStyle* json, Budget& budget) : out_(out), json_(json), budget_(budget) {}

  // NOLINTBEGIN(misc-no-recursion): as deep as values nest
  void write(const Value& value) {
    budget_.spend(value.bulk());
    if (value.is<String>()) return write_string(value.text());
    if (const auto* list = value.as<List>(); list != nullptr && list->kind != List::Kind::generator) {
      return write_list(*list);
    }
    if (const auto* dict = value.as<Dict>()) return write_dict(*dict);
    put(scalar_text(value));
  }

 private:
  void write_list(const List& list) {
    const bool is_tuple = json_ == nullptr && list.kind == List::Kind::tuple;
    open(is_tuple ? "(" : "[");
    for (const Value& item : list.items) {
      separate(&item == list.items.data());
      write(item);
    }
    close(is_tuple ? (list.items.size() == 1 ? ",)" : ")") : "]", list.items.empty());
  }

  void write_dict(const Dict& dict) {
    Entries entries = dict.entries;
    if (json_ != nullptr && json_->sort_keys) {
      std::ranges::stable_sort(entries, [&](const auto& a, const auto& b) { return less(a.first, b.first, budget_); });
    }
    open("{");
    for (const auto& [key, value] : entries) {
      separate(&key == &entries[0].first);
      write(json_ == nullptr || key.is<String>() ? key : Value::of(scalar_text(key)));
      put(json_ != nullptr ? std::string_view(json_->after_key) : ": ");
      write(value);
    }
    close("}", entries.empty());
  }
  // NOLINTEND(misc-no-recursion)

  [[nodiscard]] std::string scalar_text(const Value& value) const {
    const bool is_json = json_ != nullptr;
    if (value.is<None>()) return is_json ? "null" : "None";
    if (value.is<bool>()) return value.is_true() ? (is_json ? "true" : "True") : (is_json ? "false" : "False");
    if (value.is<int64_t>()) return fmt::to_string(value.integer());
    if (value.is<Undefined>() && !is_json) return "Undefined";
    if (!value.is<double>()) value.refuse_as("something that it can print");
    const double number = value.number();
    if (std::isnan(number)) return is_json ? "NaN" : "nan";
    if (is_json && std::isinf(number)) return number > 0 ? "Infinity" : "-Infinity";
    return float_text(number);
  }

  void write_string(const Text& text) {
    const auto has = [&](char letter) { return text.view().find(letter) != std::string::npos; };
    const std::string_view quote = json_ != nullptr || (has('\'') && !has('"')) ? "\"" : "'";
    put(quote);
    for (std::string_view rest = text.view(); !rest.empty();) {
      const std::string_view character = pop_character(rest);
      const std::string escape = escape_for(code_point_of(character), quote[0]);
      out_.append_for(text, character, escape.empty() ? character : escape);
    }
    put(quote);
  }

  /// Empty if it needs none.
  [[nodiscard]] std::string escape_for(uint32_t letter, char quote) const {
    if (letter == '\\' || letter == static_cast<uint32_t>(quote)) return {'\\', static_cast<char>(letter)};
    if (letter == '\n' || letter == '\r' || letter == '\t')
      return letter == '\n' ? "\\n" : letter == '\r' ? "\\r" : "\\t";
    if (json_ == nullptr) {
      if (is_printable(letter)) return {};
      if (letter < 0x100) return fmt::format("\\x{:02x}", letter);
      return letter < 0x10000 ? fmt::format("\\u{:04x}", letter) : fmt::format("\\U{:08x}", letter);
    }
    if (letter == '\b' || letter == '\f') return letter == '\b' ? "\\b" : "\\f";
    if (letter >= ' ' && (letter < 0x7f || !json_->ascii_only)) return {};
    if (letter < 0x10000) return fmt::format("\\u{:04x}", letter);
    return fmt::format("\\u{:04x}\\u{:04x}", 0xd7c0 + (letter >> 10), 0xdc00 + (letter & 0x3ff));
  }

  void open(std::string_view bracket) {
    put(bracket);
    ++depth_;
  }
  void separate(bool is_first) {
    if (!is_first) put(json_ != nullptr ? std::string_view(json_->after_item) : ", ");
    new_line();
  }
  void close(std::string_view bracket, bool is_empty) {
    --depth_;
    if (!is_empty) new_line();
    put(bracket);
  }
  void new_line() {
    if (json_ == nullptr || !json_->indent) return;
    put("\n");
    for (int i = 0; i < depth_; ++i) put(*json_->indent);
  }
  void put(std::string_view bytes) {
    budget_.spend_bytes(bytes.size());
    out_.append(bytes);
  }

  Text& out_;
  const JsonStyle* json_;
  Budget& budget_;
  int depth_ = 0;
};

}  // namespace

void print(Text& out, const Value& value, Budget& budget) {
  if (value.is<String>()) {
    budget.spend(value.bulk());
    out.append(value.text());
  } else if (!value.is<Undefined>()) {
    Printer(out, nullptr, budget).write(value);
  }
}

Value to_string(const Value& value, Budget& budget) {
  if (value.is<String>()) return value;
  Text text;
  print(text, value, budget);
  return text;
}

Text to_json(const Value& value, const JsonStyle& style, Budget& budget) {
  Text text;
  Printer(text, &style, budget).write(value);
  return text;
}

}  // namespace whelp::jinja
