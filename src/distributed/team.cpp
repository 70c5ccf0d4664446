#include "distributed/team.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "distributed/system.h"
#include "whelp/ranks.h"

namespace whelp {
namespace {

[[noreturn]] void raise(const Trouble& trouble) {
  const bool is_refusal = trouble.kind == Note::Kind::refusal;
  if (trouble.kind == Note::Kind::stop) throw TeamStopped(trouble.message);
  if (trouble.is_relayed) throw RelayedError(trouble.message, is_refusal);
  if (is_refusal) throw InputError(trouble.message);
  throw Error(trouble.message);
}

}  // namespace

Team::Team(std::unique_ptr<Wire> wire, std::string medium, Seconds timeout)
    : wire_(std::move(wire)),
      medium_(std::move(medium)),
      watch_(size() > 1 ? std::make_unique<Watch>(*wire_, timeout) : nullptr) {}

bool Team::any(bool own) {
  float count = own ? 1 : 0;
  sum({&count, 1});
  return count > 0;
}

std::vector<std::string> Team::gather(const std::string& own) {
  // Each rank fills its own places among zeros, so a wire needs nothing but sums.
  std::vector<double> starts(size() + 1);
  starts[rank() + 1] = static_cast<double>(own.size());
  sum(starts);
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<float> bytes(static_cast<size_t>(starts.back()));
  const auto start = [&](int index) { return bytes.begin() + static_cast<int64_t>(starts[index]); };
  std::ranges::transform(own, start(rank()), [](uint8_t byte) { return static_cast<float>(byte); });
  sum(bytes);

  std::vector<std::string> texts(size());
  for (int index = 0; index < size(); ++index) {
    std::transform(start(index), start(index + 1), std::back_inserter(texts[index]),
                   [](float byte) { return static_cast<char>(static_cast<uint8_t>(byte)); });
  }
  return texts;
}

Team::Peers Team::local_peers(const std::string& text) {
  if (size() == 1) return {};
  const std::vector<std::string> all = gather(host_name() + ' ' + text);
  return {static_cast<int>(std::count(all.begin(), all.begin() + rank(), all[rank()])),
          static_cast<int>(std::ranges::count(all, all[rank()]))};
}

void Team::in_turns(const std::function<void()>& work) {
  const bool is_first_here = local_peers().index == 0;
  for (const bool is_own_turn : {leads(), !leads() && is_first_here, !is_first_here}) {
    if (is_own_turn) work();
    any(false);
  }
}

void Team::abandon(Note::Kind kind, const std::string& message) {
  if (!watch_) return;
  const Trouble trouble = watch_->report(kind, message);
  // Another's trouble looks like a request to stop to work that can be cancelled.
  if (trouble.is_relayed || (!trouble.is_own && kind == Note::Kind::stop)) raise(trouble);
}

void Team::check() const {
  if (const std::optional<Trouble> trouble = watch_->trouble()) raise(*trouble);
}

}  // namespace whelp
