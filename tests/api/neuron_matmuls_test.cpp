#include "api/plain_codes.h"

namespace whelp::testing {
namespace {

using enum ElementType;

struct Sizes {
  int64_t batch, heads, length, width, all_neurons, neurons;
};

/// Nothing divisible by 4 and n < N; more than one tile of every kernel; whole words; and the least there is.
constexpr Sizes kOdd{2, 3, 5, 7, 13, 10};
constexpr Sizes kLarge{1, 2, 131, 70, 139, 133};
constexpr Sizes kWhole{2, 2, 4, 16, 8, 8};
constexpr Sizes kLeast{1, 1, 1, 1, 1, 1};

/// A product and its gradients, term by term.
struct PlainProduct {
  PlainProduct(const Sizes& sizes, bool is_tail, const Quantized& x, const Quantized& w, const Tensor& gradient,
               const Tensor& master_weights) {
    const auto [batch, heads, length, width, all_neurons, neurons] = sizes;
    const std::vector<int> x_codes = codes_in(x);
    const std::vector<int> w_codes = codes_in(w);
    const std::vector<double> x_scales = x.scales.read<double>();
    const std::vector<double> w_scales = w.scales.read<double>();
    const std::vector<double> g = gradient.read<double>();
    const std::vector<double> master = master_weights.read<double>();
    const Shape x_shape{batch, x.codes.shape()[1], length, x.columns};
    sums.resize(g.size());
    values.resize(g.size());
    dx.resize(x_codes.size());
    dx_from_master.resize(x_codes.size());
    dw.resize(w_codes.size());

    for (int64_t row = 0; row < batch * heads * length; ++row) {
      const int64_t h = row / length % heads;
      const int64_t token = row / (heads * length) * length + row % length;
      const int64_t x_row = x_shape[1] == 1 ? token : row;
      const double sx = x_scales[scale_index(std::ssize(x_scales), x_shape, x_row)];
      const double sw = w_scales[w_scales.size() == 1 ? 0 : h];
      for (int64_t i = 0; i < neurons; ++i) {
        for (int64_t d = 0; d < width; ++d) {
          const int64_t in = is_tail ? x_row * neurons + i : x_row * width + d;
          const int64_t weight = is_tail ? (h * all_neurons + i) * width + d : (h * width + d) * all_neurons + i;
          const int64_t out = is_tail ? token * width + d : row * neurons + i;
          sums[out] += x_codes[in] * w_codes[weight];
          values[out] += sx * sw * x_codes[in] * w_codes[weight];
          dx[in] += sw * g[out] * w_codes[weight];
          dx_from_master[in] += g[out] * master[weight];
          dw[weight] += sx * x_codes[in] * g[out];
        }
      }
    }
  }

  std::vector<int32_t> sums;
  std::vector<double> values, dx, dx_from_master, dw;
};

void expect_close(const Tensor& actual, ElementType type, const Shape& shape, const std::vector<double>& expected,
                  double tolerance, const char* what) {
  EXPECT_EQ(actual.type(), type) << what;
  EXPECT_EQ(actual.shape(), shape) << what;
  const std::vector<double> values = actual.read<double>();
  EXPECT_LE(relative_error(values, expected), tolerance) << what;
}

double tolerance_of(ElementType type) { return type == bf16 ? 1e-2 : type == f16 ? 2e-3 : 1e-5; }

class NeuronMatmuls : public OnEveryDevice {
 protected:
  void check_projection(const Sizes& sizes, bool shared, const QuantizeOptions& options, LowBitFormat format,
                        ElementType type = f32) {
    const auto [batch, heads, length, width, all_neurons, neurons] = sizes;
    const Tensor input = gaussian({batch, shared ? 1 : heads, length, width}, 1);
    const Tensor master = gaussian({heads, width, all_neurons}, 2);
    const Tensor g = gaussian({batch, heads, length, neurons}, 3, type);
    const Quantized x = quantize(input, options);
    const Quantized w = quantize_weights(master, format, options.packed);
    const PlainProduct plain(sizes, false, x, w, g, master);
    const double tolerance = tolerance_of(type);

    EXPECT_EQ(projection(x, w, i32, neurons).read<int32_t>(), plain.sums);
    expect_close(projection(x, w, type, neurons), type, g.shape(), plain.values, tolerance, "projection");
    expect_close(projection_input_gradient(g, x, w), type, input.shape(), plain.dx, tolerance, "dx");
    expect_close(projection_input_gradient(g, x, w, master), type, input.shape(), plain.dx_from_master, tolerance,
                 "dx from the master");
    const Tensor dw = projection_weight_gradient(g, x, w);
    expect_close(dw, f32, master.shape(), plain.dw, tolerance, "dw");
    const std::vector<double> values = dw.read<double>();
    for (int64_t i = 0; i < dw.elements(); ++i) EXPECT_TRUE(i % all_neurons < neurons || values[i] == 0);
  }

  void check_tail(const Sizes& sizes, QuantizeOptions options, LowBitFormat format, ElementType type = f32) {
    const auto [batch, heads, length, width, all_neurons, neurons] = sizes;
    const Tensor input = gaussian({batch, heads, length, neurons}, 4);
    const Tensor master = gaussian({heads * all_neurons, width}, 5);
    const Tensor g = gaussian({batch, 1, length, width}, 6, type);
    options.per_token = !options.scales;
    const Quantized y = quantize(input, options);
    const Quantized w = quantize_weights(master, format, options.packed);
    const PlainProduct plain(sizes, true, y, w, g, master);
    const double tolerance = tolerance_of(type);

    EXPECT_EQ(decoder_tail(y, w, i32).read<int32_t>(), plain.sums);
    expect_close(decoder_tail(y, w, type), type, g.shape(), plain.values, tolerance, "tail");
    expect_close(decoder_tail_input_gradient(g, y, w), type, input.shape(), plain.dx, tolerance, "dy");
    expect_close(decoder_tail_input_gradient(g, y, w, master), type, input.shape(), plain.dx_from_master, tolerance,
                 "dy from the master");
    const Tensor dw = decoder_tail_weight_gradient(g, y, w);
    expect_close(dw, f32, master.shape(), plain.dw, tolerance, "dw");
    const std::vector<double> values = dw.read<double>();
    for (int64_t i = 0; i < dw.elements(); ++i) EXPECT_TRUE(i / width % all_neurons < neurons || values[i] == 0);
  }

  [[nodiscard]] Quantized filled(const Shape& shape, int code, int offset = 0) const {
    const std::vector codes(count_of(shape), static_cast<int8_t>(code - offset));
    return {Tensor::from(device(), i8, shape, codes), {}, shape.back(), offset};
  }
};

TEST_P(NeuronMatmuls, AProjectionOfASharedInput) {
  check_projection(kOdd, true, {}, LowBitFormat::int8);
  check_projection(kOdd, true, {.scales = vector_of({0.02}), .packed = false}, LowBitFormat::binary);
  check_projection(kLarge, true, {}, LowBitFormat::int8);
  check_projection(kWhole, true, {.qmax = 7}, LowBitFormat::ternary);
  check_projection(kLeast, true, {}, LowBitFormat::ternary);
}

TEST_P(NeuronMatmuls, AProjectionOfEachHeadsInput) {
  check_projection(kOdd, false, {}, LowBitFormat::ternary);
  check_projection(kOdd, false, {.per_token = true, .packed = false}, LowBitFormat::int8);
  check_projection(kOdd, false, {vector_of({0.01}), 255, true}, LowBitFormat::int8);
  check_projection(kLarge, false, {}, LowBitFormat::int8);
  check_projection(kWhole, false, {}, LowBitFormat::binary);
}

TEST_P(NeuronMatmuls, ADecoderTailOfSignedOrUnsignedCodes) {
  const QuantizeOptions unsigned_codes{.qmax = 255, .positive_only = true};
  check_tail(kOdd, {}, LowBitFormat::ternary);
  check_tail(kOdd, unsigned_codes, LowBitFormat::int8);
  check_tail(kOdd, {.scales = vector_of({0.3}), .qmax = 7, .packed = false}, LowBitFormat::binary);
  check_tail(kLarge, unsigned_codes, LowBitFormat::int8);
  check_tail(kWhole, {}, LowBitFormat::int8);
  check_tail(kLeast, unsigned_codes, LowBitFormat::binary);
}

TEST_P(NeuronMatmuls, ResultsAndGradientsTakeEveryPrecision) {
  for (const ElementType type : precisions()) {
    for (const bool shared : {true, false}) check_projection(kOdd, shared, {}, LowBitFormat::int8, type);
    check_tail(kOdd, {}, LowBitFormat::ternary, type);
  }
}

TEST_P(NeuronMatmuls, TypesThatTheDeviceLacksAreRefused) {
  const Quantized x = quantize(gaussian({1, 1, 2, 4}, 1));
  const Quantized w = quantize_weights(gaussian({1, 4, 4}, 2), LowBitFormat::int8);
  for (const auto& [type, name] : {std::pair{f64, "f64"}, {f16, "f16"}, {bf16, "bf16"}}) {
    if (std::ranges::count(precisions(), type) > 0) continue;
    EXPECT_TRUE(refuses([&] { projection(x, w, type); }, {"projection: type is", name, device().id()}));
    EXPECT_TRUE(refuses([&] { quantize(vector_of({1}, type)); }, {"quantize: x is", name}));
    EXPECT_TRUE(refuses([&] { unpack_state(pack_state(vector_of({1})), type); }, {"unpack_state: type is", name}));
  }
}

TEST_P(NeuronMatmuls, TensorsMayBeLargerThanWebGpuBindsAtOnce) {
  if (GetParam().label != "webgpu_portable") GTEST_SKIP() << "only there do they lie in pieces";
  const Quantized x = quantize(gaussian({2, 1, 2051, 3}, 1));
  const Quantized w = quantize_weights(gaussian({2, 3, 4099}, 2), LowBitFormat::int8);
  const Tensor result = projection(x, w, i32);
  ASSERT_EQ(Internals::of(result).storage->placed.pieces.size(), 2);
  const std::vector<int32_t> sums = result.read<int32_t>();
  const std::vector<int> x_codes = codes_in(x);
  const std::vector<int> w_codes = codes_in(w);
  int64_t wrong = 0;
  for (int64_t row = 0; row < std::ssize(sums) / 4099; ++row) {
    const int* token = &x_codes[(row / 4102 * 2051 + row % 2051) * 3];
    const int* head = &w_codes[row / 2051 % 2 * 3 * 4099];
    for (int64_t i = 0; i < 4099; ++i) {
      const int expected = token[0] * head[i] + token[1] * head[4099 + i] + token[2] * head[8198 + i];
      wrong += sums[row * 4099 + i] == expected ? 0 : 1;
    }
  }
  EXPECT_EQ(wrong, 0);
}

TEST_P(NeuronMatmuls, TheLargestCodesNeitherSaturateNorOverflow) {
  for (const int code : {127, -127}) {
    EXPECT_EQ(projection(filled({1, 1, 2, 1001}, 127), filled({1, 1001, 3}, code), i32).read<int32_t>(),
              std::vector(6, 1001 * 127 * code));
    EXPECT_EQ(decoder_tail(filled({1, 2, 1, 32768}, 255, 128), filled({65536, 2}, code), i32).read<int32_t>(),
              std::vector(2, 65536 * 255 * code));
  }
  Quantized y = filled({1, 2, 1, 40001}, 255, 128);
  Quantized w = filled({80002, 1}, 127);
  EXPECT_TRUE(refuses([&] { decoder_tail(y, w, i32); }, {"decoder_tail", "80002 terms", "float"}));
  y.scales = w.scales = vector_of({0.5});
  EXPECT_NEAR(number_in(decoder_tail(y, w)) / (80002.0 * 255 * 127 / 4), 1, 1e-6);
}

TEST_P(NeuronMatmuls, AnEncoderMayHaveOneScale) {
  const Tensor scale = vector_of({0.5});
  const Quantized x = quantize(Tensor::from(device(), f32, {1, 1, 1, 2}, std::vector{1.0, 2.0}), {.scales = scale});
  const Quantized w =
      quantize(Tensor::from(device(), f32, {2, 2, 1}, std::vector{3.0, 4.0, -1.0, 0.5}), {.scales = scale});
  EXPECT_EQ(projection(x, w).read<double>(), (std::vector{11.0, 0.0}));
}

TEST_P(NeuronMatmuls, ALoopCompilesInItsFirstRoundsOnlyAndSeesNewValues) {
  const Tensor input = Tensor::zeros(device(), f32, {1, 1, 1, 2});
  const Tensor master = Tensor::from(device(), f32, {2, 2, 1}, std::vector{1.0, 1.0, 2.0, -2.0});
  std::vector<std::weak_ptr<const Storage>> first_results;
  for (const double factor : {1, 2, 4}) {
    input.write(std::vector{127 * factor, -27 * factor});
    const Quantized x = quantize(input);
    const Quantized w = quantize_weights(master, LowBitFormat::ternary);
    const Tensor y = projection(x, w);
    const Tensor dw = projection_weight_gradient(y, x, w);
    EXPECT_EQ(y.read<double>(), (std::vector{100 * factor, 308 * factor}));
    EXPECT_EQ(cached_programs(), 4);
    first_results.push_back(Internals::of(dw).storage);
    EXPECT_EQ(first_results.front().lock(), Internals::of(dw).storage);
  }
}

WHELP_RUN_ON_EVERY_DEVICE(NeuronMatmuls);

TEST(NeuronProduct, BadArgumentsAreRefused) {
  const DeviceHandle device({.device = "reference"});
  const auto zeros = [&](const Shape& shape) { return Tensor::zeros(device, f32, shape); };
  const Quantized x = quantize(zeros({2, 1, 5, 7}));
  const Quantized y = quantize(zeros({2, 3, 5, 10}), {.per_token = true});
  const Quantized encoder = quantize_weights(zeros({3, 7, 13}), LowBitFormat::int8);
  const Quantized decoder = quantize_weights(zeros({39, 7}), LowBitFormat::int8);

  EXPECT_TRUE(refuses([&] { projection({}, encoder); }, {"projection: x.codes", "empty handle"}));
  EXPECT_TRUE(refuses([&] { projection({zeros({2}), x.scales, 2}, encoder); }, {"x.codes is f32[2]", "i32 or i8"}));
  EXPECT_TRUE(refuses([&] { projection({x.codes, x.scales}, encoder); }, {"x.columns is 0", "i32[2, 1, 5, 2]"}));
  EXPECT_TRUE(refuses([&] { projection({x.codes, x.scales, 9}, encoder); }, {"x.columns is 9"}));
  EXPECT_TRUE(refuses([&] { projection({x.codes, x.scales, 7, 1}, encoder); }, {"x.offset", "not 1"}));
  EXPECT_TRUE(refuses([&] { projection({x.codes, {}, 7}, encoder); }, {"x.scales", "empty handle"}));
  EXPECT_TRUE(
      refuses([&] { projection({x.codes, zeros({5}), 7}, encoder); }, {"x.scales is f32[5]", "[2, 1, 5] or [1]"}));
  EXPECT_TRUE(refuses([&] { projection(x, {encoder.codes, zeros({2}), 13}); }, {"w.scales is f32[2]", "[3] or [1]"}));
  EXPECT_TRUE(refuses([&] { projection(x, {encoder.codes, encoder.scales, 13, 128}); }, {"w.offset"}));
  EXPECT_TRUE(refuses([&] { projection(y, encoder); }, {"[2, 3, 5, 10]", "[3, 7, 13]", "[H, D, N]"}));
  EXPECT_TRUE(refuses([&] { projection(quantize(zeros({2, 2, 5, 7})), encoder); }, {"[2, 2, 5, 7]", "1 or H"}));
  EXPECT_TRUE(refuses([&] { projection(x, decoder); }, {"w for [39, 7]"}));
  EXPECT_TRUE(refuses([&] { projection(x, encoder, i8); }, {"type", "i8"}));
  for (const int64_t neurons : {0, 14}) {
    EXPECT_TRUE(refuses([&] { projection(x, encoder, f32, neurons); }, {"neurons", "from 1 to 13"}));
  }
  EXPECT_TRUE(refuses([&] { decoder_tail(quantize(zeros({2, 3, 5, 10})), decoder); }, {"decoder_tail", "per_token"}));
  for (const Shape& shape : {Shape{2, 3, 5, 14}, Shape{2, 2, 5, 10}, Shape{10}}) {
    EXPECT_TRUE(refuses([&] { decoder_tail(quantize(zeros(shape)), decoder); }, {"y stands for", "n at most N"}));
  }
  EXPECT_TRUE(refuses([&] { projection_weight_gradient(zeros({2, 3, 5, 14}), x, encoder); },
                      {"projection_weight_gradient: g is f32[2, 3, 5, 14]", "[2, 3, 5, 13]"}));
  EXPECT_TRUE(refuses([&] { projection_input_gradient(zeros({2, 3, 5, 9}), x, encoder, zeros({3, 13, 7})); },
                      {"master is f32[3, 13, 7]", "[3, 7, 13]"}));
  EXPECT_TRUE(refuses([&] { decoder_tail_input_gradient(zeros({2, 5, 7}), y, decoder); }, {"g is", "[2, 1, 5, 7]"}));
  EXPECT_TRUE(refuses([&] { decoder_tail_weight_gradient(x.codes, y, decoder); }, {"g is i32", "f32"}));
}

}  // namespace
}  // namespace whelp::testing
