// The reference kernels, in scalar C++: the tests' oracle, and the fallback on an unknown CPU.
#include <algorithm>
#include <cmath>

#include "kernels.h"
#include "numerics.h"

namespace firstword {
namespace {

float sum_squares(const float* values, int count) {
    double sum = 0;
    for (int i = 0; i < count; ++i) sum += double{values[i]} * values[i];
    return static_cast<float>(sum);
}

void quantize_int8(const float* values, const float* balance, ByteGroup* group) {
    float transformed[kGroupSize];
    for (int i = 0; i < kGroupSize; ++i) transformed[i] = values[i] * balance[i];
    hadamard(transformed);

    float scale = kSmallestScale;
    for (const float* chain : {transformed, transformed + kChainSize}) {
        scale = std::max(scale, std::sqrt(sum_squares(chain, kChainSize)) / kChainLengthUnrounded);
        for (int quad = 0; quad < kQuads; ++quad) {
            const float a = chain[quad], b = chain[quad + kQuads];
            const float peak = std::max({std::abs(a), std::abs(b), std::abs(a + b)});
            scale = std::max(scale, peak / kLargestByte);
        }
    }

    int starts[2] = {};
    for (int quad = 0; quad < kQuads; ++quad) {
        for (int byte = 0; byte < 4; ++byte) {
            const auto value =
                static_cast<int8_t>(nearest(transformed[element_at(quad, byte)] / scale));
            group->quads[quad][byte] = value;
            starts[byte / 2] -= kWeightOffset * value;
        }
    }
    group->chain_starts[0] = static_cast<uint16_t>(starts[0]);
    group->chain_starts[1] = static_cast<uint16_t>(starts[1]);
    group->sum_start = starts[0] + starts[1];
    group->scale = scale;
}

int weight_at(const Q8Tile& tile, int row, int quad, int byte) {
    return tile.quads[quad][row][byte] - kWeightOffset;
}

int weight_at(const Q4Tile& tile, int row, int quad, int byte) {
    return kQ4Levels[tile.quad_pairs[quad / 2][row][byte] >> (quad % 2 * 4) & 15];
}

template <class Tile>
void add_product(const Tile& tile, const ByteGroup& input, float* sums) {
    for (int row = 0; row < kPanelRows; ++row) {
        int sum = 0;
        for (int quad = 0; quad < kQuads; ++quad) {
            for (int byte = 0; byte < 4; ++byte) {
                sum += weight_at(tile, row, quad, byte) * input.quads[quad][byte];
            }
        }
        sums[row] += static_cast<float>(sum) * from_bfloat16(tile.scales[row]) * input.scale;
    }
}

void add_product(const F32Tile& tile, const F32Group& input, float* sums) {
    for (int column = 0; column < kGroupSize; ++column) {
        for (int row = 0; row < kPanelRows; ++row) {
            sums[row] += tile.weights[column][row] * input.values[column];
        }
    }
}

template <class Tile, class Group>
void multiply_panel(const PanelProduct& product) {
    const auto* tiles = static_cast<const Tile*>(product.tiles);
    const auto* inputs = static_cast<const Group*>(product.inputs);
    for (int i = 0; i < product.panels * product.tokens; ++i) {
        const int panel = i / product.tokens, token = i % product.tokens;
        std::fill_n(product.sums[i], kPanelRows, 0.0f);
        for (int group = 0; group < product.groups; ++group) {
            add_product(tiles[panel * product.groups + group],
                        inputs[group * product.input_stride + token], product.sums[i]);
        }
    }
}

void multiply(Format format, const PanelProduct& product) {
    if (format == Format::kF32) multiply_panel<F32Tile, F32Group>(product);
    if (format == Format::kQ8) multiply_panel<Q8Tile, ByteGroup>(product);
    if (format == Format::kQ4) multiply_panel<Q4Tile, ByteGroup>(product);
}

void attend_one(const SpanAttention& span, const Query& query, Partial& result) {
    float scores[kSpanTokens];
    result.largest = -INFINITY;
    for (int key = query.begin; key < query.end; ++key) {
        const HeadPage& page = *span.pages[key / kPageTokens];
        const int token = key % kPageTokens;
        int64_t sum = 0;
        for (int i = 0; i < span.width; ++i) {
            sum += query.values[i] * page.shorts()[HeadPage::key_index(token, i)];
        }
        scores[key] = static_cast<float>(sum) * page.key_scales[token] * query.scale;
        result.largest = std::max(result.largest, scores[key]);
    }

    result.total = 0;
    std::fill_n(result.mix, span.width, 0.0f);
    for (int key = query.begin; key < query.end; ++key) {
        const HeadPage& page = *span.pages[key / kPageTokens];
        const int token = key % kPageTokens;
        const float weight = std::exp2(scores[key] - result.largest);
        result.total += weight;
        for (int i = 0; i < span.width; ++i) {
            result.mix[i] += weight * page.value_scales[token] *
                             page.shorts()[HeadPage::value_index(span.width, token, i)];
        }
    }
}

void attend(const SpanAttention& span) {
    for (int i = 0; i < span.count; ++i) attend_one(span, span.queries[i], span.results[i]);
}

float quantize_int16(const float* values, int count, float length, int16_t* shorts) {
    const float scale = std::max(kSmallestScale, std::sqrt(sum_squares(values, count)) / length);
    for (int i = 0; i < count; ++i) shorts[i] = static_cast<int16_t>(nearest(values[i] / scale));
    return scale;
}

void gate(Activation activation, float* gates, const float* ups, int count) {
    for (int i = 0; i < count; ++i) {
        const float x = gates[i];
        const float share = activation == Activation::kSilu
                                ? 1 / (1 + std::exp(-x))
                                : (1 + std::tanh(0.7978845608f * (x + 0.044715f * x * x * x))) / 2;
        gates[i] = x * share * ups[i];
    }
}

float largest(const float* values, int count) { return *std::max_element(values, values + count); }

float mass_above(const float* values, int count, float floor, float top,
                 float inverse_temperature) {
    double mass = 0;
    for (int i = 0; i < count; ++i) {
        if (values[i] > floor) mass += std::exp((values[i] - top) * inverse_temperature);
    }
    return static_cast<float>(mass);
}

}  // namespace

const Kernels kReferenceKernels = {"plain",  1,       1,           quantize_int8,
                                   multiply, attend,  sum_squares, quantize_int16,
                                   gate,     largest, mass_above};

}  // namespace firstword
