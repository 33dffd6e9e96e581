#include "packing.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "numerics.h"

namespace firstword {
namespace {

using Group = std::array<float, kGroupSize>;

// hadamard(w) . hadamard(x) = 64 (w . x), so the weights are divided by 64.
Group transformed(Group group) {
    hadamard(group.data());
    for (float& weight : group) weight /= kGroupSize;
    return group;
}

float length(const float* values, int count) {
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += values[i] * values[i];
    return std::sqrt(sum);
}

void pack_row(const Group& weights, int row, F32Tile& tile) {
    for (int column = 0; column < kGroupSize; ++column) tile.weights[column][row] = weights[column];
}

void pack_row(const Group& original, int row, Q8Tile& tile) {
    const Group weights = transformed(original);
    float peak = 0;
    for (float weight : weights) peak = std::max(peak, std::abs(weight));
    const float longest =
        std::max(length(&weights[0], kChainSize), length(&weights[kChainSize], kChainSize));
    tile.scales[row] = to_bfloat16_up(
        std::max({kSmallestScale, peak / kLargestByte, longest / kChainLengthUnrounded}));

    const float inverse = 1 / from_bfloat16(tile.scales[row]);
    for (int quad = 0; quad < kQuads; ++quad) {
        for (int byte = 0; byte < 4; ++byte) {
            const int level = nearest(weights[element_at(quad, byte)] * inverse);
            tile.quads[quad][row][byte] = static_cast<uint8_t>(level + kWeightOffset);
        }
    }
}

// The index of the nearest 4-bit level, for each half step from -32 to 32. Borders between levels
// fall on half steps, so the table is exact.
constexpr auto kNearestLevel = [] {
    std::array<uint8_t, 128> table{};
    for (int half_steps = -64, index = 0; half_steps < 64; ++half_steps) {
        while (index < 15 && half_steps >= kQ4Levels[index] + kQ4Levels[index + 1]) ++index;
        table[half_steps + 64] = static_cast<uint8_t>(index);
    }
    return table;
}();

int half_step(float value) {
    return static_cast<int>(std::min(127.0f, std::max(0.0f, 2 * value + 64)));
}

struct Fit {
    float scale;
    float explained;  // squared error = sum(weight^2) - explained
};

// Rounds with one scale, then gives the least-squares scale for the levels that this chose.
Fit fit_levels(const Group& weights, float scale) {
    const float inverse = 1 / scale;
    Group levels;
    for (int i = 0; i < kGroupSize; ++i) {
        levels[i] = kQ4Levels[kNearestLevel[half_step(weights[i] * inverse)]];
    }
    float along[8] = {}, squares[8] = {};  // eight running sums, which the compiler can vectorize
    for (int i = 0; i < kGroupSize; i += 8) {
        for (int j = 0; j < 8; ++j) {
            along[j] += levels[i + j] * weights[i + j];
            squares[j] += levels[i + j] * levels[i + j];
        }
    }
    for (int j = 1; j < 8; ++j) along[0] += along[j], squares[0] += squares[j];
    return {along[0] / squares[0], along[0] * (along[0] / squares[0])};
}

// The error is a jagged function of the scale, so try many around the one that suits a Gaussian.
float search_q4_scale(const Group& weights) {
    constexpr float kLevelsPerDeviation = 11.5f;
    const float usual = length(weights.data(), kGroupSize) / 8 / kLevelsPerDeviation;
    if (!(usual > kSmallestScale)) return kSmallestScale;
    Fit best = {usual, 0};
    for (float factor = 0.76f; factor < 1.3f; factor *= 1.06f) {
        for (float sign : {1.0f, -1.0f}) {
            const Fit fit = fit_levels(weights, usual * factor * sign);
            if (fit.explained > best.explained) best = fit;
        }
    }
    return fit_levels(weights, best.scale).scale;
}

void pack_row(const Group& original, int row, Q4Tile& tile) {
    const Group weights = transformed(original);
    tile.scales[row] = to_bfloat16_up(search_q4_scale(weights));
    const float inverse = 1 / from_bfloat16(tile.scales[row]);
    const auto index = [&](int quad, int byte) {
        return kNearestLevel[half_step(weights[element_at(quad, byte)] * inverse)];
    };
    for (int quad = 0; quad < kQuads; quad += 2) {
        for (int byte = 0; byte < 4; ++byte) {
            tile.quad_pairs[quad / 2][row][byte] = index(quad, byte) | index(quad + 1, byte) << 4;
        }
    }
}

template <class Tile>
void pack_tiles(const float* weights, int rows, int columns, void* tiles, ThreadPool& pool) {
    const size_t groups = divide_up(columns, kGroupSize);
    pool.for_each(divide_up(rows, kPanelRows), [&](int panel) {
        for (int row = panel * kPanelRows; row < (panel + 1) * kPanelRows; ++row) {
            for (int column = 0; column < columns; column += kGroupSize) {
                Group group{};
                if (row < rows) {
                    std::copy_n(weights + size_t(row) * columns + column,
                                std::min(kGroupSize, columns - column), group.begin());
                }
                Tile& tile = static_cast<Tile*>(tiles)[panel * groups + column / kGroupSize];
                pack_row(group, row % kPanelRows, tile);
            }
        }
    });
    pool.rest();
}

}  // namespace

void unpack_row(const Matrix& matrix, int row, float* weights) {
    const size_t first_tile = size_t(row / kPanelRows) * matrix.groups();
    const int lane = row % kPanelRows;
    for (int group = 0; group < matrix.groups(); ++group, weights += kGroupSize) {
        if (matrix.format == Format::kF32) {
            const auto& tile = reinterpret_cast<const F32Tile*>(matrix.tiles)[first_tile + group];
            for (int i = 0; i < kGroupSize; ++i) weights[i] = tile.weights[i][lane];
            continue;
        }
        const auto& tile = reinterpret_cast<const Q8Tile*>(matrix.tiles)[first_tile + group];
        for (int i = 0; i < kGroupSize; ++i) {
            weights[i] = tile.quads[i % kQuads][lane][i / kQuads] - kWeightOffset;
        }
        hadamard(weights);
        const float scale = from_bfloat16(tile.scales[lane]);
        for (int i = 0; i < kGroupSize; ++i)
            weights[i] *= scale * matrix.balance[group * kGroupSize + i];
    }
}

size_t packed_bytes(Format format, int rows, int columns) {
    return tile_bytes(format) * divide_up(rows, kPanelRows) * divide_up(columns, kGroupSize);
}

void pack(Format format, const float* weights, int rows, int columns, void* tiles,
          ThreadPool& pool) {
    if (format == Format::kF32) pack_tiles<F32Tile>(weights, rows, columns, tiles, pool);
    if (format == Format::kQ8) pack_tiles<Q8Tile>(weights, rows, columns, tiles, pool);
    if (format == Format::kQ4) pack_tiles<Q4Tile>(weights, rows, columns, tiles, pool);
}

}  // namespace firstword
