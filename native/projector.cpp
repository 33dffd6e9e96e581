#include "projector.h"

#include <cstring>

#include "numerics.h"

namespace firstword {
namespace {

// The sums of this many tokens stay in the L1 cache. It is a multiple of every kTileTokens.
constexpr int kTokensAtOnce = 180;
constexpr int kMostPanels = 2;

using Sums = float (*)[kPanelRows];

void copy_panel(const float* from, float* to) { std::memcpy(to, from, kPanelRows * sizeof *from); }

void add_panel(const float* __restrict from, float* __restrict to) {
    for (int row = 0; row < kPanelRows; ++row) to[row] += from[row];
}

}  // namespace

void Projector::prepare(const Matrix& matrix, int tokens) {
    tokens_ = tokens;
    if (matrix.format == Format::kF32) {
        floats_.reshape(matrix.groups(), tokens);
    } else {
        bytes_.reshape(matrix.groups(), tokens);
    }
}

void Projector::encode(const Matrix& matrix, int token, const float* values) {
    for (int group = 0; group < matrix.groups(); ++group) {
        const int first = group * kGroupSize;
        if (matrix.format == Format::kF32) {
            std::copy_n(values + first, kGroupSize, floats_[group][token].values);
        } else {
            kernels_.quantize_int8(values + first, matrix.balance + first, &bytes_[group][token]);
        }
    }
}

// Calls finish(first_panel, panels, first_token, tokens, sums[panel * tokens + token]) for each run
// of `most_panels` neighbours.
template <class Finish>
void Projector::for_each_product(const Matrix& matrix, int most_panels, const Finish& finish) {
    if (matrix.energy) gather_energy(matrix);
    const size_t panel_bytes = tile_bytes(matrix.format) * matrix.groups();
    pool_.for_each(divide_up(matrix.panels(), most_panels), [&](int task) {
        alignas(64) float sums[kMostPanels * kTokensAtOnce][kPanelRows];
        const int panel = task * most_panels;
        const int panels = std::min(most_panels, matrix.panels() - panel);
        for (int first = 0; first < tokens_; first += kTokensAtOnce) {
            const int count = std::min(kTokensAtOnce, tokens_ - first);
            const void* inputs = matrix.format == Format::kF32
                                     ? static_cast<const void*>(floats_[0] + first)
                                     : static_cast<const void*>(bytes_[0] + first);
            kernels_.multiply(matrix.format,
                              {matrix.tiles + panel * panel_bytes, inputs, matrix.groups(), tokens_,
                               count, sums, panels, tile_tokens_});
            for (int i = 0; matrix.bias && i < panels * count; ++i) {
                add_panel(matrix.bias + (panel + i / count) * kPanelRows, sums[i]);
            }
            finish(panel, panels, first, count, sums);
        }
    });
}

// Calls write(sums, output) for each token's share of each panel.
template <class Write>
void Projector::write_products(const Matrix& matrix, Rows<float>& outputs, const Write& write) {
    const auto finish = [&](int panel, int panels, int first, int count, Sums sums) {
        for (int token = 0; token < count; ++token) {
            for (int i = 0; i < panels; ++i) {
                write(sums[i * count + token], outputs[first + token] + (panel + i) * kPanelRows);
            }
        }
    };
    for_each_product(matrix, kernels_.tile_panels, finish);
}

void Projector::multiply(const Matrix& matrix, Rows<float>& outputs) {
    write_products(matrix, outputs, [](const float* sums, float* to) { copy_panel(sums, to); });
}

void Projector::multiply_and_add(const Matrix& matrix, Rows<float>& outputs) {
    write_products(matrix, outputs, [](const float* sums, float* to) { add_panel(sums, to); });
}

void Projector::multiply_gated(const Matrix& gate_up, Activation activation, Rows<float>& outputs) {
    for_each_product(gate_up, 2, [&](int panel, int, int first, int count, Sums sums) {
        kernels_.gate(activation, sums[0], sums[count], count * kPanelRows);
        for (int i = 0; i < count; ++i)
            copy_panel(sums[i], outputs[first + i] + panel / 2 * kPanelRows);
    });
}

// energy[column] += input^2. It dequantizes the inputs, so that serving pays nothing for this.
void Projector::gather_energy(const Matrix& matrix) const {
    pool_.for_each(matrix.groups(), [&](int group) {
        for (int token = 0; token < tokens_; ++token) {
            const ByteGroup& input = bytes_[group][token];
            float values[kGroupSize];
            for (int quad = 0; quad < kQuads; ++quad) {
                for (int byte = 0; byte < 4; ++byte) {
                    values[element_at(quad, byte)] = input.quads[quad][byte] * input.scale;
                }
            }
            hadamard(values);
            for (int i = 0, column = group * kGroupSize; i < kGroupSize; ++i, ++column) {
                const float value = values[i] / kGroupSize / matrix.balance[column];
                matrix.energy[column] += value * value;
            }
        }
    });
}

}  // namespace firstword
