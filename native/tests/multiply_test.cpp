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

struct Encoded {
    Encoded(const Kernels& kernels, Format format, std::vector<float> values, int columns,
            const std::vector<float>& balance)
        : groups(columns / kGroupSize),
          tokens(values.size() / columns),
          bytes((groups * tokens + kInputSlack) * input_group_bytes(format)),
          scales(tokens),
          inputs{bytes.data(), tokens, scales.data()} {
        for (int token = 0; token < tokens; ++token) {
            float* own = &values[token * columns];
            kernels.encode(format, own, balance.data(), groups, own, inputs, token);
        }
    }

    int groups, tokens;
    std::vector<std::byte> bytes;
    std::vector<Scale> scales;
    Inputs inputs;
};

struct Case {
    Format format;
    int rows, columns;
    std::vector<float> weights, inputs;
    Write write = Write::kStore;
    const float* bias = nullptr;
    Activation activation = {};
};

constexpr float kUntouched = 3;

// [token][kProductRows]
std::vector<float> product(const Kernels& kernels, const Kernels& encoder, const Case& given) {
    ThreadPool pool(1);
    std::vector<std::byte> tiles(packed_bytes(given.format, given.rows, given.columns));
    pack(given.format, given.weights.data(), given.rows, given.columns, tiles.data(), pool);
    const Encoded encoded(encoder, given.format, given.inputs, given.columns,
                          std::vector<float>(given.columns, 1));
    std::vector<float> outputs(encoded.tokens * kProductRows, kUntouched);
    kernels.multiply({given.format, tiles.data(), given.rows / kPanelRows, encoded.groups,
                      given.bias, encoded.inputs, encoded.tokens, given.write, outputs.data(),
                      kProductRows, given.activation});
    return outputs;
}

TEST(products_are_close_to_the_true_ones) {
    std::mt19937 random(1);
    const int columns = 256, tokens = 75;
    const auto weights = gaussian(random, kProductRows * columns);
    const auto inputs = gaussian(random, tokens * columns);
    for_each_kernels_and_format([&](const Kernels& kernels, Format format) {
        const auto sums =
            product(kernels, kernels, {format, kProductRows, columns, weights, inputs});
        double squares = 0;
        for (int i = 0; i < tokens * kProductRows; ++i) {
            double truth = 0;
            for (int j = 0; j < columns; ++j) {
                truth += weights[i % kProductRows * columns + j] *
                         inputs[i / kProductRows * columns + j];
            }
            squares += (sums[i] - truth) * (sums[i] - truth);
        }
        const double errors[] = {1e-6, 0.016, 0.1, 0.011};  // by format
        CHECK(std::sqrt(squares / (tokens * kProductRows) / columns) < errors[int(format)]);
    });
}

// One group, so the integer sum is the whole result, and any overflow or saturation would show.
TEST(extreme_products_match_the_reference) {
    std::mt19937 random(2);
    const auto weights = extreme_groups(random, kProductRows);
    for (float size : {1e-20f, 1.0f, 1e12f}) {
        auto inputs = extreme_groups(random, 29);
        for (float& input : inputs) input *= size;
        for_each_kernels_and_format([&](const Kernels& kernels, Format format) {
            if (format == Format::kF32) return;
            const Case given = {format, kProductRows, kGroupSize, weights, inputs};
            const auto found = product(kernels, kernels, given);
            const auto expected = product(kReferenceKernels, kernels, given);
            for (size_t i = 0; i < found.size(); ++i) {
                CHECK_NEAR(found[i], expected[i], 1e-6f * std::abs(expected[i]) + 1e-30f);
            }
        });
    }
}

TEST(the_longest_row_does_not_overflow) {
    std::vector<float> row(kMostColumns);  // every byte is 127 after the Hadamard transform
    for (int i = 0; i < kMostColumns; i += kGroupSize) row[i] = 1;
    Case given = {Format::kQ8Rows, kPanelRows, kMostColumns, {}, {}};
    for (int i = 0; i < kPanelRows; ++i)
        given.weights.insert(given.weights.end(), row.begin(), row.end());
    given.inputs.assign(given.weights.begin(), given.weights.begin() + 6 * kMostColumns);
    for (const Kernels* kernels : available_kernels()) {
        if (kernels->q8_format != given.format) continue;
        CHECK_NEAR(product(*kernels, *kernels, given)[0], kMostColumns / kGroupSize, 0.01);
    }
}

TEST(every_way_of_writing_matches_the_reference_and_spares_other_rows) {
    std::mt19937 random(5);
    const auto bias = gaussian(random, kProductRows);
    const auto weights = gaussian(random, kProductRows * 128, 0.1f);
    for (float size : {0.0f, 1.0f, 8.0f, 200.0f, 1e9f}) {
        const auto inputs = gaussian(random, 19 * 128, size);
        for_each_kernels_and_format([&](const Kernels& kernels, Format format) {
            for (const auto& [write, rows, activation] :
                 {std::tuple{Write::kStore, 16, Activation{}},
                  {Write::kAdd, 16, {}},
                  {Write::kAdd, 32, {}},
                  {Write::kGate, 32, {1, 0, INFINITY, 0}},
                  {Write::kGate, 32, {1.596f, 0.0714f, INFINITY, 0}},
                  {Write::kGate, 32, {1.702f, 0, 7, 1}}}) {
                const Case given = {format, rows,  128,         weights,
                                    inputs, write, bias.data(), activation};
                const auto found = product(kernels, kernels, given);
                const auto expected = product(kReferenceKernels, kernels, given);
                const float unit = std::pow(1 + size, write == Write::kGate ? 2 : 1);
                for (size_t i = 0; i < found.size(); ++i) {
                    CHECK_NEAR(found[i], expected[i], expected[i] == kUntouched ? 0 : 5e-5f * unit);
                }
            }
        });
    }
}

TEST(a_token_gets_the_same_sums_in_any_batch) {
    std::mt19937 random(3);
    const int columns = 128, most = 66;
    const auto weights = gaussian(random, kProductRows * columns);
    const auto inputs = gaussian(random, most * columns);
    for_each_kernels_and_format([&](const Kernels& kernels, Format format) {
        const auto all =
            product(kernels, kernels, {format, kProductRows, columns, weights, inputs});
        for (int tokens = 1; tokens < most; tokens += tokens < 25 ? 1 : 8) {
            const std::vector<float> last(inputs.end() - tokens * columns, inputs.end());
            const auto some =
                product(kernels, kernels, {format, kProductRows, columns, weights, last});
            CHECK(std::equal(some.rbegin(), some.rend(), all.rbegin()));
        }
    });
}

TEST(encoding_matches_the_reference) {
    std::mt19937 random(4);
    const int columns = 2 * kGroupSize;
    const auto values = extreme_groups(random, 200);
    for (const auto& balance : {std::vector<float>(columns, 0.5f), gaussian(random, columns)}) {
        for_each_kernels_and_format([&](const Kernels& kernels, Format format) {
            if (format == Format::kF32) return;
            const Encoded found(kernels, format, values, columns, balance);
            const Encoded expected(kReferenceKernels, format, values, columns, balance);
            const auto check = [](const auto& own, const auto& truth, float scale,
                                  float true_scale) {
                CHECK_NEAR(scale, true_scale, 1e-5f * true_scale);
                for (int i = 0; i < kGroupSize; ++i) {
                    CHECK_NEAR(own.quads[i / 4][i % 4], truth.quads[i / 4][i % 4], 1);
                }
            };
            for (int i = 0; i < 2 * found.tokens; ++i) {
                if (format == Format::kQ8Rows) {
                    check(*found.inputs.at<RowGroup>(0, i), *expected.inputs.at<RowGroup>(0, i),
                          found.scales[i % found.tokens].scale,
                          expected.scales[i % found.tokens].scale);
                } else {
                    const auto *own = found.inputs.at<ByteGroup>(0, i),
                               *truth = expected.inputs.at<ByteGroup>(0, i);
                    check(*own, *truth, own->scale, truth->scale);
                }
            }
        });
    }
}

}  // namespace
}  // namespace firstword::testing
