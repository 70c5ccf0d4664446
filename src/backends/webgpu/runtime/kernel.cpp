#include "backends/webgpu/runtime/kernel.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <limits>
#include <set>
#include <sstream>

#include "core/arithmetic.h"
#include "core/error.h"

namespace whelp::webgpu {
namespace {

constexpr int64_t kMaxWorkgroupsPerDimension = 65535;

constexpr auto kShaders = std::to_array<std::pair<std::string_view, std::string_view>>({
#include "shaders.inc"
});

/// Replaces `from` wherever it is not the end of a longer name.
std::string replaced(std::string text, const std::string& from, const std::string& to) {
  const auto is_name = [](char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; };
  for (size_t at = text.find(from); at != std::string::npos; at = text.find(from, at + 1)) {
    if (at == 0 || !is_name(from.front()) || !is_name(text[at - 1])) text.replace(at, from.size(), to);
  }
  return text;
}

class Assembler {
 public:
  Assembler(Kernel kernel, const Limits& limits) : kernel_(std::move(kernel)) {
    const int64_t height = ceil_div(kernel_.workgroups, kMaxWorkgroupsPerDimension);
    const int64_t width = ceil_div(kernel_.workgroups, height);
    job_ = {.label = kernel_.shader, .workgroups = {static_cast<uint32_t>(width), static_cast<uint32_t>(height)}};
    kernel_.parameters["grid_width"] = width;
    kernel_.parameters["workgroups"] = kernel_.workgroups;
    kernel_.constants["SUBGROUPS"] = limits.subgroups;
    std::erase_if(kernel_.buffers, [](const auto& entry) { return !entry.second; });
    kernel_.constants["HALF"] =
        std::ranges::any_of(kernel_.buffers, [](const auto& entry) { return entry.second.dtype == DType::f16; });
  }

  Job run() && {
    include("main");
    include(kernel_.shader);
    expand(kernel_.generated);
    std::string head = constant("HALF") != 0 ? "enable f16;\n" : "";
    head += "struct Parameters {\n" + fields_ + "}\n@group(0) @binding(0) var<uniform> p: Parameters;\n";
    for (const auto& [name, value] : kernel_.constants) head += fmt::format("const {} = {}u;\n", name, constant(name));
    for (const Array& array : arrays_) head += declare(array);
    job_.source = head + body_;
    return std::move(job_);
  }

 private:
  struct Array {
    std::string name;
    std::string type;
    Slice slice;
    bool written;
  };

  // NOLINTBEGIN(misc-no-recursion): as deep as the embedded files nest
  void include(const std::string& name) {
    if (!included_.insert(name).second) return;
    const auto file = std::ranges::find(kShaders, name, [](const auto& entry) { return entry.first; });
    if (file == kShaders.end()) fail("there is no shader '{}'", name);
    expand(std::string(file->second));
  }

  void expand(const std::string& text) {
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) {
      std::string directive;
      std::string name;
      std::string argument;
      std::istringstream(line) >> directive >> name >> argument;
      if (name.ends_with(':')) name.pop_back();

      if (directive == "#include") {
        include(name);
      } else if (directive == "#read" || directive == "#write") {
        const auto buffer = kernel_.buffers.find(name);
        if (buffer != kernel_.buffers.end()) add_array({name, argument, buffer->second, directive == "#write"});
      } else if (directive == "#parameter") {
        add_parameter(name, argument);
      } else if (directive == "#if") {
        const auto [then, otherwise] = read_block(lines);
        expand(kernel_.buffers.contains(name) || constant(name) != 0 ? then : otherwise);
      } else if (directive == "#for") {
        const std::string block = read_block(lines).first;
        const int64_t count = kernel_.constants.contains(argument) ? constant(argument) : std::stoi(argument);
        for (int64_t i = 0; i < count; ++i) expand(replaced(block, '{' + name + '}', std::to_string(i)));
      } else {
        body_ += line + '\n';
      }
    }
  }

  /// The lines up to the matching #end: those before its #else, and those after.
  std::pair<std::string, std::string> read_block(std::istream& lines) const {
    std::pair<std::string, std::string> parts;
    std::string* part = &parts.first;
    int depth = 0;
    for (std::string line; std::getline(lines, line);) {
      std::string directive;
      std::istringstream(line) >> directive;
      if (directive == "#if" || directive == "#for") ++depth;
      if (directive == "#end" && depth-- == 0) return parts;
      if (directive == "#else" && depth == 0) {
        part = &parts.second;
      } else {
        *part += line + '\n';
      }
    }
    fail("the shader {} lacks an #end", kernel_.shader);
  }

  [[nodiscard]] int64_t constant(const std::string& name) const {
    const auto found = kernel_.constants.find(name);
    return found == kernel_.constants.end() ? 0 : static_cast<int64_t>(found->second.value);
  }

  void add_parameter(const std::string& name, const std::string& type) {
    const auto found = kernel_.parameters.find(name);
    if (found == kernel_.parameters.end()) fail("the shader {} was not given its '{}'", kernel_.shader, name);
    fields_ += fmt::format("  {}: {},\n", name, type);
    job_.uniforms.push_back(type == "f32" ? std::bit_cast<uint32_t>(static_cast<float>(found->second.value))
                                          : static_cast<uint32_t>(static_cast<int64_t>(found->second.value)));
  }

  void add_array(const Array& array) {
    Array& added = arrays_.emplace_back(array);
    if (array.type != "Vector") return;
    if (is_blocks(array.slice.dtype)) return add_blocks(added);
    const bool is_half = array.slice.dtype == DType::f16;
    if (is_half) added.type = "StoredVector";

    // Runs start at multiples of 64 rows, which in f16 may be between the places where a binding can.
    std::string element = array.name + "[at]";
    added.slice = array.slice.aligned();
    if (const int64_t skipped = added.slice.elements() - array.slice.elements(); skipped > 0) {
      kernel_.parameters[array.name + "_skipped"] = skipped;
      add_parameter(array.name + "_skipped", "u32");
      element = fmt::format("{0}[at + p.{0}_skipped / LANES]", array.name);
    }
    body_ += fmt::format("fn stored_{}(at: u32) -> {} {{ return {}; }}\n", array.name, added.type, element);
    body_ += fmt::format("fn load_{}(at: u32) -> Vector {{ return Vector({}); }}\n", array.name, element);
    if (!array.written) return;
    body_ += fmt::format("fn store_{}(at: u32, value: Vector) {{ {} = {}; }}\n", array.name, element,
                         is_half ? "to_half(value)" : "value");
  }

  /// Shaders count weights in 32 bits.
  void add_blocks(Array& array) {
    const LowBitLayout format = format_of(array.slice.dtype);
    if (array.slice.elements() * format.block > std::numeric_limits<uint32_t>::max()) {
      refuse("WebGPU cannot take a matrix of {} that has 2^32 weights or more", format.name);
    }
    array.type = "u32";
    kernel_.constants.insert({{fmt::format("IS_{}", format.name), true},
                              {"BLOCK_WEIGHTS", format.block},
                              {"BLOCK_BYTES", format.block_bytes},
                              {"GROUP_WEIGHTS", format.group}});
    body_ += fmt::format("fn block_word(at: u32) -> u32 {{ return {}[at]; }}\n", array.name);
    body_ += fmt::format("fn load_{}(at: u32) -> Vector {{ return block_weights(at); }}\n", array.name);
    body_ += fmt::format("fn stored_{}(at: u32) -> StoredVector {{ return StoredVector(block_weights(at)); }}\n",
                         array.name);
    include("block_weights");
  }
  // NOLINTEND(misc-no-recursion)

  std::string declare(const Array& array) {
    const bool writable = std::ranges::any_of(arrays_, [&](const Array& other) {
      return other.written && other.slice.address.buffer == array.slice.address.buffer;
    });
    const Array& first = *std::ranges::find(arrays_, array.slice, &Array::slice);
    if (writable && &first != &array) {
      body_ = replaced(body_, array.name + '[', first.name + '[');
      return {};
    }
    job_.bindings.push_back({array.slice, writable});
    return fmt::format("@group(0) @binding({}) var<storage, {}> {}: array<{}>;\n", job_.bindings.size(),
                       writable ? "read_write" : "read", array.name, array.type);
  }

  Kernel kernel_;
  Job job_;
  std::vector<Array> arrays_;
  std::set<std::string> included_;
  std::string fields_;
  std::string body_;
};

}  // namespace

Job assemble(const Kernel& kernel, const Limits& limits) { return Assembler(kernel, limits).run(); }

}  // namespace whelp::webgpu
