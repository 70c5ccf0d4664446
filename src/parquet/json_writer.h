#pragma once

#include <arrow/type_fwd.h>

#include <string>

namespace whelp {

/// An element of an array as JSON. Null fields of a struct are left out, since Arrow gives every struct of a column
/// all fields that any has. Dates and the like become strings. Refuses one of more than `max_bytes`.
std::string json_of(const arrow::Array& array, int64_t index, size_t max_bytes);

}  // namespace whelp
