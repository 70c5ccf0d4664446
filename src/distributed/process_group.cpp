#include "distributed/process_group.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "distributed/system.h"
#include "whelp/ranks.h"

namespace whelp {
namespace {

[[noreturn]] void raise(const Fault& fault) {
  const bool is_refusal = fault.kind == ControlMessage::Kind::refusal;
  if (fault.kind == ControlMessage::Kind::stop) throw GroupStopped(fault.message);
  if (fault.is_relayed) throw RelayedError(fault.message, is_refusal);
  if (is_refusal) throw InputError(fault.message);
  throw Error(fault.message);
}

}  // namespace

ProcessGroup::ProcessGroup(std::unique_ptr<Transport> transport, std::string transport_name, Seconds timeout)
    : transport_(std::move(transport)),
      transport_name_(std::move(transport_name)),
      watchdog_(size() > 1 ? std::make_unique<Watchdog>(*transport_, timeout) : nullptr) {}

bool ProcessGroup::any(bool own) {
  float count = own ? 1 : 0;
  all_reduce({&count, 1});
  return count > 0;
}

std::vector<std::string> ProcessGroup::all_gather(const std::string& own) {
  // Each rank fills its own places among zeros, so a transport needs nothing but all-reduce.
  std::vector<double> starts(size() + 1);
  starts[rank() + 1] = static_cast<double>(own.size());
  all_reduce(starts);
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<float> bytes(static_cast<size_t>(starts.back()));
  const auto start = [&](int index) { return bytes.begin() + static_cast<int64_t>(starts[index]); };
  std::ranges::transform(own, start(rank()), [](uint8_t byte) { return static_cast<float>(byte); });
  all_reduce(bytes);

  std::vector<std::string> texts(size());
  for (int index = 0; index < size(); ++index) {
    std::transform(start(index), start(index + 1), std::back_inserter(texts[index]),
                   [](float byte) { return static_cast<char>(static_cast<uint8_t>(byte)); });
  }
  return texts;
}

ProcessGroup::Peers ProcessGroup::local_peers(const std::string& text) {
  if (size() == 1) return {};
  const std::vector<std::string> all = all_gather(host_name() + ' ' + text);
  return {static_cast<int>(std::count(all.begin(), all.begin() + rank(), all[rank()])),
          static_cast<int>(std::ranges::count(all, all[rank()]))};
}

void ProcessGroup::main_first(const std::function<void()>& work) {
  const bool is_first_here = local_peers().index == 0;
  for (const bool is_own_turn : {is_main(), !is_main() && is_first_here, !is_first_here}) {
    if (is_own_turn) work();
    any(false);
  }
}

void ProcessGroup::abort(ControlMessage::Kind kind, const Phrase& message) {
  if (!watchdog_) return;
  const Fault fault = watchdog_->report(kind, message);
  // Another's fault looks like a request to stop to work that can be cancelled.
  if (fault.is_relayed || (!fault.is_own && kind == ControlMessage::Kind::stop)) raise(fault);
}

void ProcessGroup::check() const {
  if (const std::optional<Fault> fault = watchdog_->fault()) raise(*fault);
}

}  // namespace whelp
