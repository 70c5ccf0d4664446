#pragma once

#include <memory>
#include <utility>

#include "api/open_device.h"
#include "api/tensor/foreign_memory.h"
#include "api/tensor/program.h"
#include "whelp/optimizer.h"

// What lies behind the public handles.

namespace whelp {

struct DeviceHandle::Impl : ChosenDevice {
  explicit Impl(ChosenDevice chosen) : ChosenDevice(std::move(chosen)), foreign(*device), programs(*device) {}

  ForeignMemory foreign;
  ProgramCache programs;
};

struct Tensor::Impl {
  Impl(DeviceHandle owner, std::shared_ptr<const Storage> memory)
      : device(std::move(owner)), storage(std::move(memory)) {}
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  DeviceHandle device;
  std::shared_ptr<const Storage> storage;
};

/// Refuses a number that names no type.
DType dtype_of(ElementType type);

/// Those that take a tensor refuse an empty handle.
struct Internals {
  static DeviceHandle::Impl& of(const DeviceHandle& device);
  static const Tensor::Impl& of(const Tensor& tensor);
  static const TensorType& type_of(const Tensor& tensor) { return of(tensor).storage->type; }
  static Tensor tensor(const DeviceHandle& device, std::shared_ptr<const Storage> storage);
  static TensorProgram& program_of(Optimizer& optimizer);
};

}  // namespace whelp
