#include "device/runtime.h"

#include <algorithm>
#include <iterator>
#include <ranges>
#include <set>
#include <utility>

#include "core/arithmetic.h"
#include "core/error.h"
#include "graph/passes/pieces.h"

namespace whelp {
namespace {

/// NaN in every float type and −1 as an index, so that reading what was never written shows.
constexpr std::byte kPoison{0xff};
/// So the host never holds a wider copy of a whole tensor.
constexpr int64_t kConvertedAtOnce = int64_t{1} << 22;

const DeviceTensor& find_named(const std::map<std::string, DeviceTensor>& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) fail("the plan has no input or output '{}'", name);
  return found->second;
}

std::vector<VariableName> part_names(const Graph& graph, ValueId stack) {
  std::vector<VariableName> names;
  for (const ValueId part : graph.stacks.at(stack)) names.push_back(graph.name_of(part));
  return names;
}

/// Gives a tensor's pieces the placements of a layout from `first` on.
void place(DeviceTensor& tensor, std::span<const std::shared_ptr<Buffer>> buffers, const Layout& layout, size_t first) {
  for (Address& piece : tensor.pieces) {
    const Placement& placement = layout.placements[first++];
    piece = {buffers[placement.buffer].get(), placement.offset};
  }
}

}  // namespace

void write_pieces(Device& device, const DeviceTensor& tensor, std::span<const std::byte> bytes, int64_t first) {
  while (!bytes.empty()) {
    const Address piece = tensor.pieces[first / tensor.piece_bytes];
    const int64_t within = first % tensor.piece_bytes;
    const int64_t size = std::min(std::ssize(bytes), tensor.piece_bytes - within);
    device.write({piece.buffer, piece.offset + within}, bytes.first(size));
    bytes = bytes.subspan(size);
    first += size;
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

const TensorType& Executable::input_type(const std::string& input) const { return find_named(inputs_, input); }

void Executable::run() {
  for (const auto& program : programs_) program->run();
}

std::vector<double> Executable::profile() {
  std::vector<double> seconds;
  for (const auto& program : programs_) std::ranges::copy(program->profile(), std::back_inserter(seconds));
  return seconds;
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
  has_lent_addresses_ = true;
  Runtime borrower(*device_);
  borrower.mapped_ = mapped_;
  for (const auto& [name, tensor] : variables_) {
    if (name.role == Role::weight || name.role == Role::working_copy) borrower.adopt(name, tensor);
  }
  return borrower;
}

std::vector<VariableName> Runtime::stacked_with(const VariableName& name) const {
  const auto stack = std::ranges::find_if(stacks_, [&](const auto& parts) { return std::ranges::count(parts, name); });
  return stack == stacks_.end() ? std::vector{name} : *stack;
}

void Runtime::allocate_variables(Role role, std::span<Unit> units, const LayoutLimits& limits) {
  std::vector<int64_t> sizes;
  for (const auto& [name, tensor] : units | std::views::join) {
    std::ranges::copy(cut_into_pieces(tensor.bytes(), tensor.piece_bytes), std::back_inserter(sizes));
  }
  // Packing keeps the order and leaves no gap after a part. Only a stack must not be spread over buffers.
  const bool has_stacks = std::ranges::any_of(units, [](const Unit& unit) { return unit.size() > 1; });
  const Layout layout = pack_memory(sizes, has_stacks ? LayoutLimits{} : limits);
  // The room for blocks is never touched if they are mapped.
  const bool has_blocks = std::ranges::any_of(units, [](const Unit& unit) { return is_blocks(unit[0].second.dtype); });
  for (const int64_t bytes : layout.buffer_bytes) {
    if (has_blocks) {
      variable_buffers_.push_back(device_->allocate_lazily(bytes));
      allocated_bytes_ += bytes;
    } else {
      variable_buffers_.push_back(role == Role::offloaded ? device_->allocate_on_host(bytes)
                                                          : allocate(bytes, std::byte{0}));
    }
  }
  size_t index = 0;
  for (auto& [name, tensor] : units | std::views::join) {
    place(tensor, std::span(variable_buffers_).last(layout.buffer_bytes.size()), layout, index);
    index += tensor.pieces.size();
    variables_.emplace(name, std::move(tensor));
  }
}

void Runtime::reserve_variables(std::span<const Plan> plans) {
  std::map<VariableName, DeviceTensor> missing;
  std::map<VariableName, HostTensor> initial_values;
  std::set<std::vector<VariableName>> stacks;
  for (const Plan& plan : plans) {
    for (const auto& [name, shape, initial] : plan.graph.states) {
      if (!states_.emplace(name, shape).second || initial.empty()) continue;
      initial_values[name] = HostTensor::from({DType::f64, {std::ssize(initial)}}, initial);
    }
    for (const auto& [name, id] : plan.graph.variables) {
      if (plan.graph.stacks.contains(id)) {
        stacks.insert(part_names(plan.graph, id));
        continue;
      }
      const TensorType& type = plan.graph.values[id].type;
      const auto known = variables_.find(name);
      const TensorType& first =
          known != variables_.end() ? known->second : missing.emplace(name, plan.tensor(id)).first->second;
      if (first != type) fail("variable '{}' is {} in one plan and {} in another", name.name, first, type);
    }
  }

  std::map<Role, std::vector<Unit>> units;
  for (const std::vector<VariableName>& parts : stacks) {
    if (std::ranges::count(stacks_, parts) > 0) continue;
    Unit& unit = units[parts.front().role].emplace_back();
    for (const VariableName& part : parts) {
      const auto entry = missing.extract(part);
      if (!entry) fail("variable '{}' already has its place, and so cannot join a stack", part.name);
      unit.emplace_back(part, entry.mapped());
    }
    stacks_.push_back(parts);
  }
  for (const auto& variable : missing) units[variable.first.role].push_back({variable});
  for (auto& [role, group] : units) allocate_variables(role, group, plans.front().limits);
  for (const auto& [name, tensor] : initial_values) write(name, tensor);
}

DeviceTensor Runtime::locate(const Plan& plan, const VariableName& name, ValueId id) const {
  if (!plan.graph.stacks.contains(id)) return variables_.at(name);
  DeviceTensor stack = plan.tensor(id);
  stack.pieces = variables_.at(part_names(plan.graph, id).front()).pieces;
  return stack;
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

void Runtime::release(const VariableName& name) {
  const auto released = variables_.extract(name);
  if (!released) fail("no plan has a variable '{}'", name.name);
  mapped_.erase(name);
  allocated_bytes_ -= released.mapped().bytes();
  std::set<const Buffer*> used;
  for (const auto& [other, tensor] : variables_) {
    for (const Address& piece : tensor.pieces) used.insert(piece.buffer);
  }
  std::erase_if(variable_buffers_, [&](const auto& buffer) { return !used.contains(buffer.get()); });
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
  has_lent_addresses_ = true;
  Executable executable(*device_);
  std::vector<std::shared_ptr<Buffer>>& buffers = executable.buffers_;
  for (const int64_t bytes : plan.exchange.buffer_bytes) buffers.push_back(allocate(bytes, kPoison));
  for (size_t i = 0; i < plan.workspace.buffer_bytes.size(); ++i) buffers.push_back(workspaces_[i].buffer);

  std::map<ValueId, DeviceTensor> variables;
  for (const auto& [name, id] : plan.graph.variables) variables[id] = locate(plan, name, id);
  const auto located = [&](DeviceTensor tensor, const Plan::Place& where) {
    using enum Plan::Place::Region;
    if (where.region == variable) return variables.at(where.index);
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

  for (const Stage& stage : plan.stages) {
    std::vector<Instruction> instructions;
    for (int index = stage.first; index < stage.end; ++index) {
      Instruction& instruction = instructions.emplace_back(plan.instruction(index));
      bind(instruction.inputs, plan.graph.nodes[index].inputs);
      bind(instruction.outputs, plan.graph.nodes[index].outputs);
      instruction.scratch = located({.pieces = {Address{}}}, plan.scratch_places[index]).address();
    }
    executable.programs_.push_back(device_->compile(std::move(instructions)));
  }
  for (const auto& [name, id] : plan.graph.inputs) executable.inputs_[name] = tensor(id);
  for (const auto& [name, id] : plan.graph.outputs) executable.outputs_[name] = tensor(id);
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

void Runtime::write(const VariableName& name, const TensorView& tensor) {
  if (mapped_.contains(name)) fail("variable '{}' is mapped, and cannot be written", name.name);
  const DeviceTensor target = leading_rows(name, tensor.type.shape);
  if (tensor.type.dtype == target.dtype) return write_pieces(*device_, target, tensor.bytes);
  const int64_t elements = tensor.type.elements();
  for (int64_t first = 0; first < elements; first += kConvertedAtOnce) {
    const TensorView part = tensor.elements(first, std::min(kConvertedAtOnce, elements - first));
    write_pieces(*device_, target, part.to(target.dtype).bytes, first * size_of(target.dtype));
  }
}

void Runtime::map_or_write(const VariableName& name, const TensorView& tensor, std::shared_ptr<const void> owner) {
  const auto found = variables_.find(name);
  const bool fits = found != variables_.end() && found->second.pieces.size() == 1 && is_blocks(tensor.type.dtype) &&
                    tensor.type == static_cast<const TensorType&>(found->second);
  std::unique_ptr<Buffer> buffer = fits && owner && !has_lent_addresses_ ? device_->map(tensor.bytes) : nullptr;
  if (!buffer) return write(name, tensor);
  found->second.pieces = {{buffer.get(), 0}};
  variable_buffers_.emplace_back(buffer.release(), [kept = std::move(owner)](Buffer* mapped) { delete mapped; });
  mapped_.insert(name);
}

HostTensor Runtime::read(const VariableName& name, const Shape& shape) const {
  return PendingTensor(*device_, leading_rows(name, shape)).wait();
}

}  // namespace whelp
