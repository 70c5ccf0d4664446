#pragma once

#include "api/inference.h"

namespace whelp {

/// Model::eval. The model and the tokenizer are those of `inference`.
Evaluation evaluate(Inference& inference, const Architecture& model, const Tokenizer& tokenizer,
                    const EvalOptions& options, const NoticeCallback& on_notice);

}  // namespace whelp
