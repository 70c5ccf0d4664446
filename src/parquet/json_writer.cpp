#include "parquet/json_writer.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/scalar.h>
#include <arrow/type_traits.h>
#include <arrow/util/utf8.h>
#include <arrow/visit_array_inline.h>

#include <cmath>
#include <utility>

#include "core/error.h"
#include "io/json.h"
#include "io/json_text.h"

namespace whelp {
namespace {

class JsonWriter {
 public:
  explicit JsonWriter(size_t max_bytes) : max_bytes_(max_bytes) {}

  void write(const arrow::Array& array, int64_t index) {
    if (array.IsNull(index)) return append("null");
    if (++depth_ > kMaxJsonDepth) refuse("the row is nested over {} deep", kMaxJsonDepth);
    Element element{*this, index};
    if (!arrow::VisitArrayInline(array, &element).ok()) write_printed(array, index);
    --depth_;
  }

  [[nodiscard]] std::string json() && { return std::move(json_); }

 private:
  /// Arrow's visitor, which finds an array's own type.
  struct Element {
    JsonWriter& writer;
    int64_t index;

    arrow::Status Visit(const auto& array) {  // NOLINT(readability-identifier-naming): Arrow's
      writer.write_value(array, index);
      return arrow::Status::OK();
    }
  };

  template <typename Array>
  void write_value(const Array& array, int64_t index) {
    using Type = Array::TypeClass;
    if constexpr (arrow::is_boolean_type<Type>() || arrow::is_integer_type<Type>()) {
      append(fmt::format("{}", array.Value(index)));
    } else if constexpr (std::is_same_v<Type, arrow::FloatType> || std::is_same_v<Type, arrow::DoubleType>) {
      write_real(array.Value(index));
    } else if constexpr (arrow::is_string_type<Type>() || std::is_same_v<Type, arrow::StringViewType>) {
      write_string(array.GetView(index));
    } else if constexpr (arrow::is_base_binary_type<Type>() || std::is_same_v<Type, arrow::BinaryViewType> ||
                         std::is_same_v<Type, arrow::FixedSizeBinaryType>) {
      write_binary(array.GetView(index));
    } else if constexpr (arrow::is_list_like_type<Type>() || arrow::is_list_view_type<Type>()) {
      append("[");
      for (int64_t i = 0; i < array.value_length(index); ++i) {
        if (i > 0) append(",");
        write(*array.values(), array.value_offset(index) + i);
      }
      append("]");
    } else {
      write_printed(array, index);
    }
  }

  void write_value(const arrow::StructArray& array, int64_t index) {
    append("{");
    for (int i = 0; i < array.num_fields(); ++i) {
      write_member(array.struct_type()->field(i)->name(), *array.field(i), index);
    }
    append("}");
  }

  void write_value(const arrow::MapArray& array, int64_t index) {
    append("{");
    for (int64_t i = array.value_offset(index); i < array.value_offset(index + 1); ++i) {
      write_member(printed(*array.keys(), i), *array.items(), i);
    }
    append("}");
  }

  void write_value(const arrow::DictionaryArray& array, int64_t index) {
    write(*array.dictionary(), array.GetValueIndex(index));
  }

  void write_value(const arrow::ExtensionArray& array, int64_t index) {
    if (array.extension_type()->extension_name() == "arrow.json") return append(printed(*array.storage(), index));
    write(*array.storage(), index);
  }

  void write_member(std::string_view key, const arrow::Array& array, int64_t index) {
    if (array.IsNull(index)) return;
    if (json_.back() != '{') append(",");
    write_string(key);
    append(":");
    write(array, index);
  }

  /// pandas writes NaN for a missing number. A whole one keeps its point, as a template would print it.
  void write_real(auto value) {
    if (!std::isfinite(value)) return append("null");
    const std::string digits = fmt::format("{}", value);
    append(digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits);
  }

  /// Some writers store text so. Of an image or a sound only the size is told, which no reader takes for text.
  void write_binary(std::string_view bytes) {
    arrow::util::InitializeUTF8();
    if (arrow::util::ValidateUTF8(bytes)) return write_string(bytes);
    append(fmt::format(R"({{"binary_bytes":{}}})", bytes.size()));
  }

  static std::string printed(const arrow::Array& array, int64_t index) {
    const auto scalar = array.GetScalar(index);
    if (!scalar.ok()) refuse("a value cannot be read ({})", scalar.status().message());
    return (*scalar)->ToString();
  }

  void write_printed(const arrow::Array& array, int64_t index) { write_string(printed(array, index)); }

  void write_string(std::string_view text) {
    check_room(text.size());
    append_json_string(json_, text);
  }

  void append(std::string_view text) {
    check_room(text.size());
    json_ += text;
  }

  void check_room(size_t bytes) const {
    if (json_.size() + bytes > max_bytes_) refuse("the row is over {} MiB; split it or remove it", max_bytes_ >> 20);
  }

  size_t max_bytes_;
  std::string json_;
  int depth_ = 0;
};

}  // namespace

std::string json_of(const arrow::Array& array, int64_t index, size_t max_bytes) {
  JsonWriter writer(max_bytes);
  writer.write(array, index);
  return std::move(writer).json();
}

}  // namespace whelp
