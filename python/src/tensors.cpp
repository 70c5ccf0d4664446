#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <tuple>

#include "bindings.h"
#include "tensor_exchange.h"
#include "whelp/low_bit.h"
#include "whelp/optimizer.h"

// What whelp.ops calls. Each function takes a device and the caller's stream, and gives a list of tensors.

namespace whelp::python {
namespace {

namespace nb = nanobind;
using Tensors = std::vector<Tensor>;
using Optional = std::optional<Argument>;
/// The fields of a Quantized.
using Codes = std::tuple<Argument, Optional, int64_t, int>;

Quantized wrap(const SharedDevice& device, const Codes& codes) {
  const auto& [values, scales, columns, offset] = codes;
  return {device.wrap(values), device.wrap(scales), columns, offset};
}

LowBitFormat low_bit_format(const std::string& name) {
  if (name == "int8") return LowBitFormat::int8;
  if (name == "ternary") return LowBitFormat::ternary;
  if (name == "binary") return LowBitFormat::binary;
  throw InputError("quantize_weights: format must be int8, ternary or binary");
}

/// Binds a function that takes the device first, to be called in SharedDevice::run.
template <typename... Parameters>
void define(nb::module_& module, const char* name, Tensors (*function)(const SharedDevice&, Parameters...)) {
  module.def(
      name,
      [function](SharedDevice& device, uintptr_t stream, Parameters... arguments) {
        return device.run(stream, [&] { return function(device, arguments...); });
      },
      nb::arg(), nb::arg(), (static_cast<void>(sizeof(Parameters)), nb::arg().none())...);
}

Tensors call_unscale_clip(const SharedDevice& device, const std::vector<Argument>& arguments, double max_norm,
                          double number, const Optional& scale) {
  Tensors gradients;
  for (const Argument& argument : arguments) gradients.push_back(device.wrap(argument));
  const auto [norm, found_inf] =
      scale ? unscale_clip(gradients, max_norm, device.wrap(scale)) : unscale_clip(gradients, max_norm, number);
  return {norm, found_inf};
}

Tensors call_update_loss_scale(const SharedDevice& device, const Argument& found_inf, const Argument& scale,
                               const Argument& tracker, int growth_interval, double backoff) {
  update_loss_scale(device.wrap(found_inf), device.wrap(scale), device.wrap(tracker), growth_interval, backoff);
  return {};
}

/// Gives the scales only if it found them.
Tensors call_quantize(const SharedDevice& device, const Argument& x, const Optional& scales, int qmax,
                      bool positive_only, bool per_token, bool packed) {
  const Quantized result = quantize(device.wrap(x), {device.wrap(scales), qmax, positive_only, per_token, packed});
  return scales ? Tensors{result.codes} : Tensors{result.codes, result.scales};
}

Tensors call_quantize_weights(const SharedDevice& device, const Argument& w, const std::string& format, bool packed) {
  const Quantized result = quantize_weights(device.wrap(w), low_bit_format(format), packed);
  return {result.codes, result.scales};
}

Tensors call_projection(const SharedDevice& device, const Codes& x, const Codes& w, const std::string& type,
                        std::optional<int64_t> neurons) {
  return {projection(wrap(device, x), wrap(device, w), element_type(type), neurons)};
}

Tensors call_decoder_tail(const SharedDevice& device, const Codes& y, const Codes& w, const std::string& type) {
  return {decoder_tail(wrap(device, y), wrap(device, w), element_type(type))};
}

template <auto gradient>
Tensors call_input_gradient(const SharedDevice& device, const Argument& g, const Codes& input, const Codes& w,
                            const Optional& master) {
  return {gradient(device.wrap(g), wrap(device, input), wrap(device, w), device.wrap(master))};
}

template <auto gradient>
Tensors call_weight_gradient(const SharedDevice& device, const Argument& g, const Codes& input, const Codes& w) {
  return {gradient(device.wrap(g), wrap(device, input), wrap(device, w))};
}

Tensors call_pack_state(const SharedDevice& device, const Argument& state, int64_t block) {
  const PackedState packed = pack_state(device.wrap(state), block);
  return {packed.codes, packed.scales};
}

Tensors call_unpack_state(const SharedDevice& device, const Argument& codes, const Argument& scales, int64_t block,
                          const std::string& type) {
  return {unpack_state({device.wrap(codes), device.wrap(scales), block}, element_type(type))};
}

}  // namespace

void bind_tensors(nb::module_& module) {
  nb::module_ tensors = module.def_submodule("tensors");
  nb::class_<SharedDevice>(tensors, "Device").def(nb::init<const std::string&, int>());
  define(tensors, "unscale_clip", call_unscale_clip);
  define(tensors, "update_loss_scale", call_update_loss_scale);
  define(tensors, "quantize", call_quantize);
  define(tensors, "quantize_weights", call_quantize_weights);
  define(tensors, "projection", call_projection);
  define(tensors, "decoder_tail", call_decoder_tail);
  define(tensors, "projection_input_gradient", call_input_gradient<projection_input_gradient>);
  define(tensors, "projection_weight_gradient", call_weight_gradient<projection_weight_gradient>);
  define(tensors, "decoder_tail_input_gradient", call_input_gradient<decoder_tail_input_gradient>);
  define(tensors, "decoder_tail_weight_gradient", call_weight_gradient<decoder_tail_weight_gradient>);
  define(tensors, "pack_state", call_pack_state);
  define(tensors, "unpack_state", call_unpack_state);
  bind_optimizer(tensors);
}

}  // namespace whelp::python
