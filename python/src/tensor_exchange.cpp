#include "tensor_exchange.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <string_view>

namespace whelp::python {
namespace {

namespace nb = nanobind;
using Code = nb::dlpack::dtype_code;

struct KnownType {
  ElementType type;
  std::string_view name;
  Code code;
  uint8_t bits;

  [[nodiscard]] nb::dlpack::dtype dtype() const { return {static_cast<uint8_t>(code), bits, 1}; }
};

constexpr std::array<KnownType, 6> kTypes{{{ElementType::f64, "f64", Code::Float, 64},
                                           {ElementType::f32, "f32", Code::Float, 32},
                                           {ElementType::f16, "f16", Code::Float, 16},
                                           {ElementType::bf16, "bf16", Code::Bfloat, 16},
                                           {ElementType::i32, "i32", Code::Int, 32},
                                           {ElementType::i8, "i8", Code::Int, 8}}};

}  // namespace

ElementType element_type(const std::string& name) {
  const auto* known = std::ranges::find(kTypes, name, &KnownType::name);
  if (known == kTypes.end()) throw InputError(fmt::format("dtype must be f32, f16, bf16 or i32, not {:?}", name));
  return known->type;
}

SharedDevice::SharedDevice(const std::string& id, int ordinal) : device_({.device = id}), ordinal_(ordinal) {}

Tensor SharedDevice::wrap(const Argument& argument) const {
  const auto& [name, array] = argument;
  const auto* known = std::ranges::find(kTypes, array.dtype(), &KnownType::dtype);
  if (known == kTypes.end()) throw InputError(name + " must be of float64, float32, float16, bfloat16, int32 or int8");
  try {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): Python has checked those that are written
    void* memory = const_cast<void*>(array.data());
    return Tensor::wrap(device_, known->type, {array.shape_ptr(), array.shape_ptr() + array.ndim()}, memory);
  } catch (const InputError& error) {
    throw InputError(fmt::format("{} cannot be used: {}", name, error.what()));
  }
}

std::vector<Lent> SharedDevice::run(uintptr_t stream, const std::function<std::vector<Tensor>()>& work) {
  void* const theirs = std::bit_cast<void*>(stream);
  std::vector<Tensor> results;
  {
    const nb::gil_scoped_release released;
    const std::scoped_lock turn(shared_->turn);
    device_.wait_for(theirs);
    try {
      take_back_loans(theirs);
      results = work();
    } catch (...) {
      device_.hand_over(theirs);
      throw;
    }
    device_.hand_over(theirs);
  }
  std::vector<Lent> lent;
  lent.reserve(results.size());
  for (Tensor& result : results) lent.push_back(lend({std::move(result), theirs}));
  return lent;
}

Lent SharedDevice::lend(Loan loan) {
  struct Held {
    std::shared_ptr<Shared> lender;
    Loan loan;
  };
  auto* held = new Held{shared_, std::move(loan)};
  const nb::capsule owner(held, [](void* pointer) noexcept {
    const std::unique_ptr<Held> ended(static_cast<Held*>(pointer));
    const std::scoped_lock lock(ended->lender->returns);
    ended->lender->returned.push_back(std::move(ended->loan));
  });
  const Tensor& tensor = held->loan.tensor;
  const std::vector<size_t> shape(tensor.shape().begin(), tensor.shape().end());
  return {tensor.data(),
          shape.size(),
          shape.data(),
          owner,
          nullptr,
          std::ranges::find(kTypes, tensor.type(), &KnownType::type)->dtype(),
          ordinal_ < 0 ? nb::device::cpu::value : nb::device::cuda::value,
          std::max(ordinal_, 0)};
}

void SharedDevice::take_back_loans(void* current_stream) {
  std::vector<Loan> loans;
  {
    const std::scoped_lock lock(shared_->returns);
    loans.swap(shared_->returned);
  }
  // Their programs may now overwrite them.
  for (const Loan& loan : loans) {
    if (loan.stream != current_stream) device_.wait_for(loan.stream);
  }
}

}  // namespace whelp::python
