#include <algorithm>
#include <cstring>

#include "check.h"
#include "numerics.h"
#include "packing.h"

namespace firstword::testing {
namespace {

// Groups that are hard after the Hadamard transform: all in one element, one pair or one chain, or
// all alike.
std::vector<float> extreme_groups(std::mt19937& random, int count) {
    std::vector<float> values = gaussian(random, count * kGroupSize);
    for (int index = 0; index < count; ++index) {
        float* group = &values[index * kGroupSize];
        const float size = index % 2 ? -1 : 1;
        const auto keep = [&](auto wanted) {
            for (int i = 0; i < kGroupSize; ++i) group[i] = wanted(i) ? size : 0;
        };
        const int kind = index / 2 % 7;
        if (kind == 0) keep([](int) { return true; });
        if (kind == 1) keep([](int i) { return i < kChainSize; });
        if (kind == 2) keep([](int i) { return i == 5; });
        if (kind == 3) keep([](int i) { return i == 5 || i == 5 + kQuads; });
        if (kind == 4) keep([](int) { return false; });
        hadamard(group);
    }
    return values;
}

std::vector<float> product(const Kernels& kernels, const Kernels& quantizer, Format format,
                           const std::vector<float>& weights, const std::vector<float>& inputs,
                           int tile_tokens = 0) {
    const int columns = weights.size() / kPanelRows, groups = columns / kGroupSize;
    const int tokens = inputs.size() / columns;
    ThreadPool pool(1);
    std::vector<float> tiles(packed_bytes(format, kPanelRows, columns) / sizeof(float));
    pack(format, weights.data(), kPanelRows, columns, tiles.data(), pool);

    const std::vector<float> ones(kGroupSize, 1);
    std::vector<ByteGroup> bytes(groups * tokens);
    std::vector<F32Group> floats(groups * tokens);
    for (int i = 0; i < groups * tokens; ++i) {
        const float* values = &inputs[i % tokens * columns + i / tokens * kGroupSize];
        quantizer.quantize_int8(values, ones.data(), &bytes[i]);
        std::copy_n(values, kGroupSize, floats[i].values);
    }
    std::vector<float> sums(tokens * kPanelRows, NAN);
    const void* encoded = format == Format::kF32 ? static_cast<void*>(floats.data()) : bytes.data();
    kernels.multiply(format,
                     {tiles.data(), encoded, groups, tokens, tokens,
                      reinterpret_cast<float (*)[kPanelRows]>(sums.data()), 1, tile_tokens});
    return sums;
}

constexpr Format kFormats[] = {Format::kF32, Format::kQ8, Format::kQ4};

TEST(products_are_close_to_the_true_ones) {
    std::mt19937 random(1);
    const int columns = 256, tokens = 13;
    const auto weights = gaussian(random, kPanelRows * columns);
    const auto inputs = gaussian(random, tokens * columns);
    for (const Kernels* kernels : available_kernels()) {
        for (const auto& [format, error] :
             {std::pair{Format::kF32, 1e-6}, {Format::kQ8, 0.016}, {Format::kQ4, 0.1}}) {
            const auto sums = product(*kernels, *kernels, format, weights, inputs);
            double squares = 0;
            for (int i = 0; i < tokens * kPanelRows; ++i) {
                double truth = 0;
                for (int j = 0; j < columns; ++j) {
                    truth += weights[i % kPanelRows * columns + j] *
                             inputs[i / kPanelRows * columns + j];
                }
                squares += (sums[i] - truth) * (sums[i] - truth);
            }
            CHECK(std::sqrt(squares / (tokens * kPanelRows) / columns) < error);
        }
    }
}

// One group, so the integer sum is the whole result, and any overflow or saturation would show.
TEST(extreme_products_match_the_reference) {
    std::mt19937 random(2);
    const auto weights = extreme_groups(random, kPanelRows);
    for (float size : {1e-20f, 1.0f, 1e12f}) {
        auto inputs = extreme_groups(random, 29);
        for (float& input : inputs) input *= size;
        for (const Kernels* kernels : available_kernels()) {
            for (Format format : {Format::kQ8, Format::kQ4}) {
                const auto found = product(*kernels, *kernels, format, weights, inputs);
                const auto expected = product(kReferenceKernels, *kernels, format, weights, inputs);
                for (size_t i = 0; i < found.size(); ++i) {
                    CHECK_NEAR(found[i], expected[i], 1e-6f * std::abs(expected[i]) + 1e-30f);
                }
            }
        }
    }
}

TEST(a_token_gets_the_same_sums_in_any_batch_and_any_tile) {
    std::mt19937 random(3);
    const int columns = 192;
    const auto weights = gaussian(random, kPanelRows * columns);
    const auto inputs = gaussian(random, 26 * columns);
    for (const Kernels* kernels : available_kernels()) {
        for (Format format : kFormats) {
            const auto all = product(*kernels, *kernels, format, weights, inputs);
            for (int tokens = 1; tokens < 26; ++tokens) {
                const std::vector<float> last(inputs.end() - tokens * columns, inputs.end());
                const auto some = product(*kernels, *kernels, format, weights, last);
                CHECK(std::equal(some.rbegin(), some.rend(), all.rbegin()));
                CHECK(product(*kernels, *kernels, format, weights, inputs, tokens) == all);
            }
        }
    }
}

TEST(quantizing_matches_the_reference) {
    std::mt19937 random(4);
    const auto values = extreme_groups(random, 200);
    const std::vector<float> halves(kGroupSize, 0.5f), uneven = gaussian(random, kGroupSize);
    for (const Kernels* kernels : available_kernels()) {
        for (size_t first = 0; first < values.size(); first += kGroupSize) {
            for (const float* balance : {halves.data(), uneven.data()}) {
                ByteGroup found, expected;
                kernels->quantize_int8(&values[first], balance, &found);
                kReferenceKernels.quantize_int8(&values[first], balance, &expected);
                CHECK_NEAR(found.scale, expected.scale, 1e-5f * expected.scale);
                for (int i = 0; i < kGroupSize; ++i) {
                    CHECK_NEAR(found.quads[i / 4][i % 4], expected.quads[i / 4][i % 4], 1);
                }
            }
        }
    }
}

}  // namespace
}  // namespace firstword::testing
