// Quantizes a group of activations to int8, without leaving the registers.
#pragma once

#include "kernels/elementwise.h"

namespace firstword {
namespace {

constexpr int kGroupVectors = kGroupSize / kLanes;
constexpr int kQuadVectors = kQuads / kLanes;

template <int kDistance = 1>
FIRSTWORD_INLINE Floats hadamard_lanes(Floats x) {
    if constexpr (kDistance == kLanes) {
        return x;
    } else {
        const Floats signs = (lane_numbers(EachLane{}) & kDistance) != 0 ? splat(-1) : splat(1);
        return hadamard_lanes<2 * kDistance>(
            multiply_add(x, signs, exchange<kDistance>(x, EachLane{})));
    }
}

FIRSTWORD_INLINE void hadamard_vectors(Floats (&x)[kGroupVectors]) {
    FIRSTWORD_UNROLL
    for (int stage = 0; stage < __builtin_ctz(kGroupVectors); ++stage) {
        const int distance = 1 << stage;
        FIRSTWORD_UNROLL
        for (int i = 0; i < kGroupVectors; ++i) {
            if (i & distance) continue;
            const Floats low = x[i], high = x[i + distance];
            x[i] = low + high;
            x[i + distance] = low - high;
        }
    }
}

// The smallest scale at which no chain and no pair passes the limits of formats.h.
FIRSTWORD_INLINE float safe_scale(const Floats (&x)[kGroupVectors]) {
    Floats squares[2] = {}, peaks{};
    FIRSTWORD_UNROLL
    for (int chain = 0; chain < 2; ++chain) {
        FIRSTWORD_UNROLL
        for (int i = 0; i < kQuadVectors; ++i) {
            const Floats a = x[2 * chain * kQuadVectors + i];
            const Floats b = x[(2 * chain + 1) * kQuadVectors + i];
            squares[chain] = multiply_add(a, a, multiply_add(b, b, squares[chain]));
            peaks = larger(larger(peaks, magnitude(a + b)), larger(magnitude(a), magnitude(b)));
        }
    }
    const float length = __builtin_sqrtf(larger(sum_lanes(squares[0]), sum_lanes(squares[1])));
    const float scale =
        larger(length * (1 / kChainLengthUnrounded), largest_lane(peaks) * (1.0f / kLargestByte));
    return larger(scale, kSmallestScale);
}

void quantize_int8(const float* values, const float* balance, ByteGroup* group) {
    Floats x[kGroupVectors];
    FIRSTWORD_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
        x[i] =
            hadamard_lanes(load<Floats>(values + i * kLanes) * load<Floats>(balance + i * kLanes));
    }
    hadamard_vectors(x);

    const float scale = safe_scale(x), inverse = 1 / scale;
    Words sums[2] = {};
    FIRSTWORD_UNROLL
    for (int i = 0; i < kQuadVectors; ++i) {
        Words quads{};
        FIRSTWORD_UNROLL
        for (int byte = 0; byte < 4; ++byte) {
            const Words value = rounded_bits(x[byte * kQuadVectors + i] * inverse) - kRounderBits;
            sums[byte / 2] += value;
            quads |= (value & 0xFF) << (8 * byte);
        }
        store(group->quads[i * kLanes], quads);
    }
    const uint32_t first = -kWeightOffset * sum_lanes(sums[0]);
    const uint32_t second = -kWeightOffset * sum_lanes(sums[1]);
    group->chain_starts[0] = static_cast<uint16_t>(first);
    group->chain_starts[1] = static_cast<uint16_t>(second);
    group->sum_start = static_cast<int32_t>(first + second);
    group->scale = scale;
}

}  // namespace
}  // namespace firstword
