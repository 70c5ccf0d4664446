#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "whelp/phrase.h"

namespace whelp {

/// Where a model runs, and in which type.
struct DeviceChoice {
  /// "auto", "cpu", "cuda" or "webgpu", the last two with an optional index as in "cuda:1"; or the slow "reference".
  std::string device = "auto";
  /// "auto", "f32", "bf16", "f16" or "fp8". A device refuses one that it lacks.
  std::string precision = "auto";
  /// For a CPU; 0 means all its cores.
  int threads = 0;
  /// Gives the same bits on every run, at some cost in speed on a GPU.
  bool deterministic = false;
  /// Leaves out the kernels for particular chips and, on WebGPU, every optional feature and raised limit.
  bool portable = false;
};

/// How files become text.
struct TextOptions {
  /// As iconv names it, such as "utf-16le" or "windows-1252". A byte-order mark overrides it; empty means UTF-8.
  std::string encoding;
  /// Takes the bytes as they are, with their byte-order marks and line ends.
  bool raw = false;
};

/// Hears of what was chosen or changed on the caller's behalf, one line at a time, with no line end. It may be empty.
/// A function that takes a std::string_view will do.
using NoticeCallback = std::function<void(const Notice&)>;

}  // namespace whelp
