#pragma once

#include <memory>
#include <span>
#include <vector>

#include "device/runtime.h"
#include "models/passes.h"

namespace whelp {

/// Long enough to keep a device busy, and short enough that a short prompt wastes little on padding.
constexpr int64_t kChunkTokens = 64;

/// Key-value caches hold this many tokens, or a power of two more, and never more than the model's context.
constexpr int64_t kLeastCacheTokens = 1024;

struct DecodingForm {
  /// This and the next are for a recurrent model, and the last is for any other.
  bool packed_state = false;
  /// A token is a chunk of one, which reads every neuron.
  bool dense = false;
  int64_t cache_tokens = kLeastCacheTokens;

  auto operator<=>(const DecodingForm&) const = default;
};

/// Plans that share a key-value cache or a recurrent state: one takes a chunk of tokens, one takes one token, and for a
/// packed state a third folds the recent tokens into it. Low-bit matrices come from their packed variables.
std::vector<Plan> plan_generation(Device& device, const Architecture& model, DType precision,
                                  const DecodingForm& form = {});

/// Runs a model over one sequence, remembering what it needs of the tokens so far.
class Decoder {
 public:
  Decoder() = default;
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  virtual ~Decoder() = default;

  /// The most tokens that a sequence can have.
  [[nodiscard]] virtual int64_t capacity() const = 0;
  /// How many it has.
  [[nodiscard]] int64_t position() const { return position_; }
  void reset() { position_ = 0; }

  /// Takes one token or more, and gives the f32 logits of the next, with their padding.
  HostTensor feed(std::span<const int32_t> tokens);

 protected:
  struct Stage {
    Stage(Runtime& runtime, const Plan& plan);

    Executable executable;
    int64_t length;
  };

  /// The stage that takes the next tokens, of which `count` are left, made ready for one run.
  virtual Stage& prepare(int64_t count) = 0;

 private:
  void run(Stage& stage, std::span<const int32_t> tokens);

  int64_t position_ = 0;
};

/// `plans` are plan_generation's. The runtime already holds the weights.
std::unique_ptr<Decoder> make_decoder(Runtime& runtime, std::span<const Plan> plans, const Architecture& model);

}  // namespace whelp
