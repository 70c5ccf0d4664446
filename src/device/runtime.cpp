#include "device/runtime.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "graph/pieces.h"

namespace whelp {
namespace {

/// NaN in every float type and −1 as an index, so that reading what was never written shows.
constexpr std::byte kPoison{0xff};

const DeviceTensor& find_named(const std::map<std::string, DeviceTensor>& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) fail("the plan has no input or output '{}'", name);
  return found->second;
}

/// Gives a tensor's pieces the placements of a layout from `first` on.
void place(DeviceTensor& tensor, std::span<const std::shared_ptr<Buffer>> buffers, const Layout& layout, size_t first) {
  for (Address& piece : tensor.pieces) {
    const Placement& placement = layout.placements[first++];
    piece = {buffers[placement.buffer].get(), placement.offset};
  }
}

}  // namespace

void write_pieces(Device& device, const DeviceTensor& tensor, std::span<const std::byte> bytes) {
  auto piece = tensor.pieces.begin();
  for (const int64_t size : cut_into_pieces(std::ssize(bytes), tensor.piece_bytes)) {
    device.write(*piece++, bytes.first(size));
    bytes = bytes.subspan(size);
  }
}

PendingTensor::PendingTensor(Device& device, const DeviceTensor& tensor) : type_{tensor.dtype, tensor.shape} {
  for (const int64_t size : cut_into_pieces(tensor.bytes(), tensor.piece_bytes)) {
    pieces_.push_back(device.read(tensor.pieces[pieces_.size()], size));
  }
}

HostTensor PendingTensor::wait() && {
  HostTensor tensor{type_, pieces_.front()->wait()};
  tensor.bytes.reserve(type_.bytes());
  for (const auto& piece : std::span(pieces_).subspan(1)) {
    const std::vector<std::byte> bytes = piece->wait();
    tensor.bytes.insert(tensor.bytes.end(), bytes.begin(), bytes.end());
  }
  return tensor;
}

void Executable::write(const std::string& input, std::span<const std::byte> bytes) {
  const DeviceTensor& tensor = find_named(inputs_, input);
  if (std::ssize(bytes) != tensor.bytes()) {
    fail("input '{}' is {}, but {} bytes were given", input, format_as(tensor), bytes.size());
  }
  write_pieces(*device_, tensor, bytes);
}

PendingTensor Executable::read(const std::string& output) { return {*device_, find_named(outputs_, output)}; }

std::shared_ptr<Buffer> Runtime::allocate(int64_t bytes, std::byte fill) {
  std::shared_ptr<Buffer> buffer = device_->allocate(bytes, fill);
  allocated_bytes_ += bytes;
  return buffer;
}

void Runtime::adopt(const VariableName& name, DeviceTensor tensor) {
  if (!variables_.emplace(name, std::move(tensor)).second) fail("there is already a variable '{}'", name.name);
}

Runtime Runtime::borrow_weights() const {
  Runtime borrower(*device_);
  for (const auto& [name, tensor] : variables_) {
    if (name.role == Role::weight || name.role == Role::working_copy) borrower.adopt(name, tensor);
  }
  return borrower;
}

void Runtime::reserve_variables(std::span<const Plan> plans) {
  std::map<Role, std::map<VariableName, DeviceTensor>> missing;
  std::map<VariableName, HostTensor> initial_values;
  for (const Plan& plan : plans) {
    for (const auto& [name, shape, initial] : plan.graph.states) {
      if (!states_.emplace(name, shape).second || initial.empty()) continue;
      initial_values[name] = HostTensor::from({DType::f64, {std::ssize(initial)}}, initial);
    }
    for (const auto& [name, id] : plan.graph.variables) {
      const TensorType& type = plan.graph.values[id].type;
      const auto known = variables_.find(name);
      const TensorType& first =
          known != variables_.end() ? known->second : missing[name.role].emplace(name, plan.tensor(id)).first->second;
      if (first != type) fail("variable '{}' is {} in one plan and {} in another", name.name, first, type);
    }
  }
  for (auto& [role, group] : missing) {
    std::vector<int64_t> sizes;
    for (const auto& [name, tensor] : group) {
      std::ranges::copy(cut_into_pieces(tensor.bytes(), tensor.piece_bytes), std::back_inserter(sizes));
    }
    const Layout layout = pack_memory(sizes, plans.front().limits);
    for (const int64_t bytes : layout.buffer_bytes) variable_buffers_.push_back(allocate(bytes, std::byte{0}));
    size_t index = 0;
    for (auto& [name, tensor] : group) {
      place(tensor, std::span(variable_buffers_).last(layout.buffer_bytes.size()), layout, index);
      index += tensor.pieces.size();
    }
    variables_.merge(group);
  }
  for (const auto& [name, tensor] : initial_values) write(name, tensor);
}

void Runtime::reserve(std::span<const Plan> plans) {
  reserve_variables(plans);
  const std::vector<int64_t> sizes = shared_workspace_bytes(plans);
  workspaces_.resize(std::max(workspaces_.size(), sizes.size()));
  for (size_t i = 0; i < sizes.size(); ++i) {
    // Plans that are already loaded keep the smaller buffer.
    if (workspaces_[i].bytes < sizes[i]) workspaces_[i] = {allocate(sizes[i], kPoison), sizes[i]};
  }
}

int64_t Runtime::missing_bytes(std::span<const Plan> plans) const {
  int64_t bytes = MemoryNeed(plans).total_bytes();
  for (const auto& [name, tensor] : variables_) {
    const auto uses = [&](const Plan& plan) { return plan.graph.variables.contains(name); };
    if (std::ranges::any_of(plans, uses)) bytes -= round_up(tensor.bytes(), kTensorAlignment);
  }
  return bytes;
}

Executable Runtime::load(const Plan& plan) {
  reserve({&plan, 1});
  Executable executable(*device_);
  std::vector<std::shared_ptr<Buffer>>& buffers = executable.buffers_;
  for (const int64_t bytes : plan.exchange.buffer_bytes) buffers.push_back(allocate(bytes, kPoison));
  for (size_t i = 0; i < plan.workspace.buffer_bytes.size(); ++i) buffers.push_back(workspaces_[i].buffer);

  std::map<ValueId, const DeviceTensor*> variables;
  for (const auto& [name, id] : plan.graph.variables) variables[id] = &variables_.at(name);
  const auto located = [&](DeviceTensor tensor, const Plan::Place& where) {
    using enum Plan::Place::Region;
    if (where.region == variable) return *variables.at(where.index);
    if (where.region == exchange) place(tensor, buffers, plan.exchange, where.index);
    if (where.region == workspace) {
      place(tensor, std::span(buffers).subspan(plan.exchange.buffer_bytes.size()), plan.workspace, where.index);
    }
    return tensor;
  };
  const auto tensor = [&](ValueId id) { return located(plan.tensor(id), plan.value_places[id]); };
  const auto bind = [&](std::vector<Operand>& operands, const std::vector<ValueId>& ids) {
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] != kAbsent) operands[i].pieces = tensor(ids[i]).pieces;
    }
  };

  std::vector<Instruction> instructions;
  for (size_t index = 0; index < plan.graph.nodes.size(); ++index) {
    Instruction& instruction = instructions.emplace_back(plan.instruction(index));
    bind(instruction.inputs, plan.graph.nodes[index].inputs);
    bind(instruction.outputs, plan.graph.nodes[index].outputs);
    instruction.scratch = located({.pieces = {Address{}}}, plan.scratch_places[index]).address();
  }
  for (const auto& [name, id] : plan.graph.inputs) executable.inputs_[name] = tensor(id);
  for (const auto& [name, id] : plan.graph.outputs) executable.outputs_[name] = tensor(id);
  executable.program_ = device_->compile(std::move(instructions));
  return executable;
}

DeviceTensor Runtime::leading_rows(const VariableName& name, const Shape& shape) const {
  const auto found = variables_.find(name);
  if (found == variables_.end()) fail("no plan has a variable '{}'", name.name);
  const TensorType& whole = found->second;
  const TensorType part{whole.dtype, shape};
  if (shape.empty() || shape.size() != whole.shape.size() || shape[0] > whole.shape[0] ||
      !std::equal(shape.begin() + 1, shape.end(), whole.shape.begin() + 1)) {
    fail("variable '{}' is {}, which does not start with {}", name.name, whole, part);
  }
  return {part, found->second.piece_bytes, found->second.pieces};
}

void Runtime::write(const VariableName& name, const HostTensor& tensor) {
  const DeviceTensor target = leading_rows(name, tensor.type.shape);
  if (tensor.type.dtype == target.dtype) {
    write_pieces(*device_, target, tensor.bytes);
  } else {
    write_pieces(*device_, target, tensor.to(target.dtype).bytes);
  }
}

HostTensor Runtime::read(const VariableName& name, const Shape& shape) const {
  return PendingTensor(*device_, leading_rows(name, shape)).wait();
}

}  // namespace whelp
