#include "models/passes.h"

#include "core/error.h"
#include "core/mentions.h"
#include "nn/activations.h"
#include "nn/text_lengths.h"
#include "quant/frozen_weights.h"

namespace whelp {

Value per_token_input(Graph& graph, const char* name, const PassShape& shape) {
  return graph.input(name, {DType::i32, {shape.tokens()}});
}

Pass begin_pass(const Architecture& model, const PassShape& shape, Value positions) {
  if (shape.length > model.context()) {
    refuse("a context of {} tokens is more than the model's {}", shape.length, model.context());
  }
  if (shape.precision == DType::f16 && model.family().overflows_f16) {
    refuse("the activations of {} overflow in f16: use {}, or bf16 if the device has it", model.family().title,
           option("precision", "f32"));
  }
  Pass pass{shape.precision, shape.length, positions, shape.packed, shape.stacked};
  if (shape.state != StateForm::none) {
    if (!memory_of(model).has_state()) refuse("only a recurrent model has a state to carry");
    pass.recurrence = {.packed = shape.state == StateForm::int8};
  }
  return pass;
}

OutputHead add_forward(Graph& graph, const Architecture& model, const PassShape& shape, bool training) {
  Pass pass = begin_pass(model, shape, per_token_input(graph, port::kPositions, shape));
  pass.training = training;
  pass.upcast_logits = shape.token_losses;
  return model.head(Scope(pass), per_token_input(graph, port::kTokens, shape));
}

Value add_logits(Graph& graph, const Architecture& model, const PassShape& shape) {
  const OutputHead head = add_forward(graph, model, shape);
  return soft_capped(head.raw_logits(head.hidden), head.soft_cap);
}

Graph evaluation_graph(const Architecture& model, const PassShape& shape, std::optional<WeightForm> weights) {
  Graph graph;
  add_loss(add_forward(graph, model, shape), {model.vocabulary(), shape.loss_chunk, shape.token_losses});
  if (weights) {
    use_inference_weights(graph, *weights);
  } else {
    keep_frozen_weights_narrow(graph);
    use_low_bit_matmuls(graph, CodeSource::weights);
  }
  return graph;
}

void write_text(Executable& executable, std::span<const int32_t> tokens, std::span<const int32_t> positions,
                std::span<const int32_t> lengths) {
  executable.write(port::kTokens, tokens);
  executable.write(port::kPositions, positions);
  if (executable.has_input(kTextLengthsInput)) executable.write(kTextLengthsInput, lengths);
}

}  // namespace whelp
