#pragma once

#include "weights/gguf_mix.h"
#include "weights/model_store.h"
#include "whelp/export.h"

namespace whelp {

/// The mix that the options name, or null for f16. Refuses any other, and data to calibrate nothing on.
const Mix* mix_to_export(const ExportOptions& options);

/// Writes a model that has_gguf(), calibrated if the options or its run say so, and a Modelfile beside it.
Exported export_gguf_file(ModelStore& source, const Mix* mix, const ExportOptions& options,
                          const NoticeCallback& on_notice);

}  // namespace whelp
