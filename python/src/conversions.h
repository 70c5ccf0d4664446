#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <string>
#include <string_view>
#include <type_traits>

#include "whelp/error.h"
#include "whelp/options.h"

// Options come from Python as dicts, and results go back as dicts, from which the package makes its typed records.

namespace whelp::python {

namespace nb = nanobind;

/// A message may hold a path, which need not be UTF-8.
inline nb::str to_str(std::string_view text) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace"));
}

template <typename T>
struct Field {
  const char* name;
  const T& value;
};
template <typename T>
Field(const char*, const T&) -> Field<T>;

template <typename... T>
nb::dict record(const Field<T>&... fields) {
  nb::dict result;
  ((result[fields.name] = nb::cast(fields.value, nb::rv_policy::copy)), ...);
  return result;
}

/// Completes "must be ".
template <typename T>
constexpr const char* kind_of_value() {
  if (std::is_same_v<T, bool>) return "True or False";
  if (std::is_unsigned_v<T>) return "a whole number from 0 to 2**64 - 1";
  if (std::is_integral_v<T>) return "a whole number within its range";
  return std::is_floating_point_v<T> ? "a number" : "valid text";
}

/// Leaves `value` as it is if the option is not there. It converts only an integer to a float.
template <typename T>
void read_option(const nb::dict& options, const char* name, T& value) {
  if (!options.contains(name)) return;
  const nb::object given = options[name];
  if (nb::try_cast(given, value, std::is_floating_point_v<T>)) return;
  const nb::str shown(nb::module_::import_("reprlib").attr("repr")(given));
  throw InputError(std::string(name) + " must be " + kind_of_value<T>() + ", not " + shown.c_str());
}

inline DeviceChoice device_choice(const nb::dict& options) {
  DeviceChoice choice;
  read_option(options, "device", choice.device);
  read_option(options, "precision", choice.precision);
  read_option(options, "threads", choice.threads);
  read_option(options, "deterministic", choice.deterministic);
  read_option(options, "portable", choice.portable);
  return choice;
}

}  // namespace whelp::python
