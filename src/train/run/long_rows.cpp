#include "train/run/long_rows.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "data/batches/data_set.h"
#include "io/messages.h"

namespace whelp {
namespace {

constexpr int64_t kContextStep = 64;

}  // namespace

void hold_long_rows(Settings& settings, const TrainingData& data, int64_t positions, const FitsMemory& fits,
                    const NoticeCallback& on_notice) {
  const int64_t needed = context_for_most_rows(data.prepared());
  if (needed <= settings.context) return;
  const int64_t wanted = std::min(round_up(needed, kContextStep), positions);
  Settings longer = settings;
  longer.context = wanted;
  while (longer.context > settings.context && !fits(longer)) {
    longer.context = longer.context * 3 / 4 / kContextStep * kContextStep;
  }
  settings.context = std::max(settings.context, longer.context);
  if (settings.context < wanted) {
    notify(on_notice, "the rows want a context of {}, but the memory holds only {}", wanted, settings.context);
  }
}

}  // namespace whelp
