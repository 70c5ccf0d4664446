#pragma once

#include "hub/hub.h"
#include "whelp/train.h"

namespace whelp {

/// It refers to `callbacks`.
inline HubCallbacks hub_callbacks(const TrainCallbacks& callbacks) {
  const auto on_progress = [&callbacks](const DownloadProgress& progress) {
    if (callbacks.on_download) callbacks.on_download(progress.file, progress.bytes, progress.total_bytes);
  };
  return {callbacks.on_notice, on_progress, callbacks.should_stop};
}

}  // namespace whelp
