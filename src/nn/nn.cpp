#include "whelp/nn.h"

#include <algorithm>
#include <cmath>

#include "core/rotation.h"
#include "io/messages.h"
#include "nn/call.h"
#include "nn/layers.h"
#include "nn/limits.h"

// What cannot be written here is what the rewrites of a graph could get wrong: a linear layer's matrix is always hidden
// and never transposed, a table is neither hidden nor multiplied but by the output head, and nothing reads the logits.

namespace whelp::nn {
namespace {

using Site = Blueprint::Site;

constexpr size_t kLongestName = 200;
/// Of all the numbers that a value has for one token.
constexpr int64_t kMostOutputs = 1 << 20;

/// Rounded, since a number that a user computes may differ in its last bits from one system to another.
std::string detail(double number) { return fmt::format("{:.4e}", number); }

std::string describe(const Call::Rows& rows) {
  return rows.count == 1 ? fmt::format("a width of {}", rows.width)
                         : fmt::format("{} rows of {}", rows.count, rows.width);
}

void require_vocabulary(const Call& call, int input) {
  call.require(call.rows(input).count == call.sizes().vocabulary,
               "the table needs an entry for each of the {} tokens of Sizes::vocabulary, but has {}",
               call.sizes().vocabulary, call.rows(input).count);
}

Value elementwise(const char* function, const Value& a, const Value& b, Call::Build build) {
  Call call(function, a, b);
  call.require(call.rows(0) == call.rows(1), "it takes equal shapes, not {} and {}", describe(call.rows(0)),
               describe(call.rows(1)));
  return call.gives(call.rows(), std::move(build));
}

Value norm(const char* function, const Scope& scope, const Value& x, float epsilon, Call::Build build) {
  Call call(function, scope, x);
  call.require(epsilon > 0 && std::isfinite(epsilon), "epsilon must be above 0, not {}", epsilon);
  call.require_size("the width", x.width(), kMaxWidth);
  call.claim(fmt::format("{} of {}", function, x.width()));
  return call.gives(call.rows(), std::move(build), detail(epsilon));
}

/// Checks the options, and gives them with key_heads filled in.
AttentionOptions settled(const Call& call, AttentionOptions options) {
  if (options.key_heads == 0) options.key_heads = options.heads;
  call.require_whole_rows();
  call.require_size("heads", options.heads, kMaxHeads);
  call.require(options.key_heads > 0 && options.heads % options.key_heads == 0,
               "heads ({}) must be a multiple of key_heads ({})", options.heads, options.key_heads);
  call.require_rate(options.dropout);
  return options;
}

int64_t head_size_in(const Call& call, int64_t width, int heads) {
  call.require(width % heads == 0, "a width of {} does not divide among {} heads", width, heads);
  call.require_size("a head's size", width / heads, op::Attention::kMaxHeadSize);
  return width / heads;
}

whelp::Value attend(const Site& site, whelp::Value qkv, const AttentionOptions& options) {
  // Blocks that share a scope for their weights must still have a cache each.
  return whelp::causal_attention(site.scope / site.index, qkv,
                                 {options.heads, options.dropout, options.heads / options.key_heads});
}

}  // namespace

Scope Scope::operator/(std::string_view part) const {
  const Call call("scope", *this);
  const std::string& own = Access::blueprint(*this)->scope(Access::index(*this));
  std::string name = own.empty() ? std::string(part) : fmt::format("{}.{}", own, part);
  const auto is_plain = [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' || c == '-' ||
           c == '.';
  };
  call.require(!part.empty() && std::ranges::all_of(part, is_plain),
               "a name is made of letters, digits, _, - and ., and cannot be {}", quote(part));
  call.require(name.size() <= kLongestName, "with {} it would be longer than {} bytes", quote(part), kLongestName);
  return Access::make<Scope>(Access::blueprint(*this), Access::blueprint(*this)->add_scope(std::move(name)));
}

Scope Scope::operator/(int64_t index) const { return *this / std::to_string(index); }

int64_t Value::width() const { return Access::blueprint(*this)->step(Access::index(*this)).rows.width; }

Table table(const Scope& scope, int64_t entries, int64_t width, float deviation) {
  Call call("table", scope);
  call.require_size("entries", entries, kMaxVocabulary);
  call.require_size("the width", width, kMaxWidth);
  call.claim(fmt::format("a table of {} x {}", entries, width), {.deviation = deviation});
  return call.gives<Table>({entries, width},
                           [=](const Site& site) { return embedding_table(site.scope, entries, width, deviation); });
}

Value token_embedding(const Table& table) {
  Call call("token_embedding", table);
  require_vocabulary(call, 0);
  return call.gives({1, call.rows().width}, [](const Site& site) { return embedding(site.inputs[0], site.tokens); });
}

Value position_embedding(const Table& table) {
  Call call("position_embedding", table);
  call.require(call.rows().count >= call.sizes().context,
               "the table needs an entry for each of the {} positions of Sizes::context, but has {}",
               call.sizes().context, call.rows().count);
  return call.gives({1, call.rows().width},
                    [](const Site& site) { return embedding(site.inputs[0], site.scope.pass().positions); });
}

Logits output_head(const Value& x, const Table& table) {
  Call call("output_head", x, table);
  call.require_whole_rows();
  require_vocabulary(call, 1);
  call.require(x.width() == call.rows(1).width, "the value has a width of {}, but the table one of {}", x.width(),
               call.rows(1).width);
  return call.gives<Logits>({1, call.sizes().vocabulary}, [](const Site& site) {
    return whelp::output_head(site.scope, site.inputs[0], site.inputs[1]);
  });
}

Value parameter(const Scope& scope, int64_t width, const Init& init) {
  Call call("parameter", scope);
  call.require_size("the width", width, kMostOutputs);
  call.claim(fmt::format("a parameter of {}", width), init);
  return call.gives({1, width},
                    [=](const Site& site) { return learned_vector(site.scope, width, {init.mean, init.deviation}); });
}

Value linear(const Scope& scope, const Value& x, int64_t outputs, const LinearOptions& options) {
  Call call("linear", scope, x);
  call.require_size("outputs", outputs, kMostOutputs / call.rows().count);
  const char* bias = options.bias ? "with a bias" : "without a bias";
  call.claim(fmt::format("a linear layer from {} to {} {}", x.width(), outputs, bias),
             {.deviation = options.deviation});
  const auto build = [=](const Site& site) {
    return whelp::linear(site.scope, site.inputs[0], outputs, options.deviation, {.bias = options.bias});
  };
  return call.gives({call.rows().count, outputs}, build, options.bias ? "bias" : "");
}

Value layer_norm(const Scope& scope, const Value& x, float epsilon) {
  return norm("layer_norm", scope, x, epsilon,
              [=](const Site& site) { return whelp::layer_norm(site.scope, site.inputs[0], epsilon); });
}

Value rms_norm(const Scope& scope, const Value& x, float epsilon) {
  return norm("rms_norm", scope, x, epsilon,
              [=](const Site& site) { return whelp::rms_norm(site.scope, site.inputs[0], epsilon); });
}

Value causal_attention(const Scope& scope, const Value& queries, const Value& keys, const Value& values,
                       const AttentionOptions& options) {
  Call call("causal_attention", scope, queries, keys, values);
  const AttentionOptions own = settled(call, options);
  const int64_t head_size = head_size_in(call, queries.width(), own.heads);
  call.require(keys.width() == own.key_heads * head_size && values.width() == keys.width(),
               "keys and values must be {} heads of {}, so {} wide, not {} and {}", own.key_heads, head_size,
               own.key_heads * head_size, keys.width(), values.width());
  call.require(head_size % 2 == 0, "with separate queries, keys and values a head's size must be even, not {}",
               head_size);
  const double base = own.rotary_base;
  call.require(base == 0 || (base >= 1 && std::isfinite(base)), "rotary_base must be 0, or at least 1, not {}", base);

  // At frequencies of 0 the operation only puts the three side by side.
  const int64_t pairs = head_size / 2;
  const std::vector<double> frequencies = base == 0 ? std::vector<double>(pairs) : geometric_frequencies(pairs, base);
  const auto build = [=](const Site& site) {
    const std::vector<whelp::Value>& in = site.inputs;
    return attend(site, rotary(in[0], in[1], in[2], site.scope.pass().positions, frequencies), own);
  };
  return call.gives(call.rows(), build, fmt::format("{} {} {}", own.heads, own.key_heads, detail(base)));
}

Value causal_attention(const Scope& scope, const Value& qkv, const AttentionOptions& options) {
  Call call("causal_attention", scope, qkv);
  const AttentionOptions own = settled(call, options);
  call.require(own.rotary_base == 0, "rotary_base needs the queries, keys and values as three values");
  const int64_t head_size = head_size_in(call, qkv.width(), own.heads + 2 * own.key_heads);
  return call.gives(
      {1, own.heads * head_size}, [=](const Site& site) { return attend(site, site.inputs[0], own); },
      fmt::format("{} {}", own.heads, own.key_heads));
}

Value gelu(const Value& x) {
  Call call("gelu", x);
  return call.gives(call.rows(), [](const Site& site) { return whelp::gelu(site.inputs[0]); });
}

Value silu_gate(const Value& gate, const Value& up) {
  return elementwise("silu_gate", gate, up,
                     [](const Site& site) { return whelp::silu_gate(site.inputs[0], site.inputs[1]); });
}

Value dropout(const Value& x, float rate) {
  Call call("dropout", x);
  call.require_rate(rate);
  // A mask's rows are numbered by token, so that it is the same however a batch is cut.
  call.require_whole_rows();
  return call.hands_on([=](const Site& site) { return whelp::dropout(site.inputs[0], rate); });
}

Value operator+(const Value& a, const Value& b) {
  return elementwise("sum", a, b, [](const Site& site) { return site.inputs[0] + site.inputs[1]; });
}

Value operator*(const Value& a, const Value& b) {
  return elementwise("product", a, b, [](const Site& site) { return site.inputs[0] * site.inputs[1]; });
}

Value operator*(const Value& x, float factor) {
  Call call("scaling", x);
  call.require(std::isfinite(factor), "the factor must be finite, not {}", factor);
  return call.gives(call.rows(), [=](const Site& site) { return site.inputs[0] * factor; }, detail(factor));
}

Value reshape(const Value& x, int64_t width) {
  Call call("reshape", x);
  const int64_t numbers = call.rows().count * x.width();
  call.require(width > 0 && numbers % width == 0, "a token's {} numbers do not divide into rows of {}", numbers, width);
  return call.gives({numbers / width, width}, [=](const Site& site) {
    return whelp::reshape(site.inputs[0], {site.inputs[0].type().elements() / width, width});
  });
}

Value landmark(const Value& x) {
  return Call("landmark", x).hands_on([](const Site& site) { return whelp::checkpoint(site.inputs[0]); });
}

}  // namespace whelp::nn
