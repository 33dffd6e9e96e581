// Rotates and rounds activations: the inputs of a matrix, and the heads of attention.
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

FIRSTWORD_INLINE void rotate_group(const float* values, const float* balance,
                                   Floats (&x)[kGroupVectors]) {
    FIRSTWORD_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
        x[i] =
            hadamard_lanes(load<Floats>(values + i * kLanes) * load<Floats>(balance + i * kLanes));
    }
    hadamard_vectors(x);
}

// quads = round(x * inverse). Adds them to the sums of their chains.
FIRSTWORD_INLINE void round_group(const Floats (&x)[kGroupVectors], float inverse,
                                  int8_t (&quads)[kQuads][4], Words (&sums)[2]) {
    FIRSTWORD_UNROLL
    for (int i = 0; i < kQuadVectors; ++i) {
        Words packed{};
        FIRSTWORD_UNROLL
        for (int byte = 0; byte < 4; ++byte) {
            const Words value = round_product(x[byte * kQuadVectors + i], inverse) - kRounderBits;
            sums[byte / 2] += value;
            packed |= (value & 0xFF) << (8 * byte);
        }
        store(quads + i * kLanes, packed);
    }
}

FIRSTWORD_INLINE void encode_group(const float* values, const float* balance, ByteGroup* group) {
    Floats x[kGroupVectors];
    rotate_group(values, balance, x);
    group->scale = safe_scale(x);
    Words sums[2] = {};
    round_group(x, 1 / group->scale, group->quads, sums);
    const uint32_t first = -kWeightOffset * sum_lanes(sums[0]);
    const uint32_t second = -kWeightOffset * sum_lanes(sums[1]);
    group->chain_starts[0] = static_cast<uint16_t>(first);
    group->chain_starts[1] = static_cast<uint16_t>(second);
    group->sum_start = static_cast<int32_t>(first + second);
}

FIRSTWORD_INLINE void encode_row(const float* values, const float* balance, int groups,
                                 float* rotated, const Inputs inputs, int token) {
    Floats x[kGroupVectors], peaks{};
    for (int first = 0; first < groups * kGroupSize; first += kGroupSize) {
        rotate_group(values + first, balance + first, x);
        FIRSTWORD_UNROLL
        for (int i = 0; i < kGroupVectors; i += 2) {
            peaks = larger(peaks, larger(magnitude(x[i]), magnitude(x[i + 1])));
            store(rotated + first + i * kLanes, x[i]);
            store(rotated + first + (i + 1) * kLanes, x[i + 1]);
        }
    }
    const float scale = larger(largest_lane(peaks) * (1.0f / kLargestByte), kSmallestScale);
    Words sums[2] = {};
    for (int group = 0; group < groups; ++group) {
        FIRSTWORD_UNROLL
        for (int i = 0; i < kGroupVectors; ++i) {
            x[i] = load<Floats>(rotated + group * kGroupSize + i * kLanes);
        }
        round_group(x, 1 / scale, inputs.at<RowGroup>(group, token)->quads, sums);
    }
    inputs.scales[token] = {scale, int32_t(-kWeightOffset * sum_lanes(sums[0] + sums[1]))};
}

void encode(Format format, const float* values, const float* balance, int groups, float* scratch,
            const Inputs& inputs, int token) {
    if (format == Format::kQ8Rows)
        return encode_row(values, balance, groups, scratch, inputs, token);
    for (int group = 0, first = 0; group < groups; ++group, first += kGroupSize) {
        if (format == Format::kF32) {
            std::memcpy(inputs.at<F32Group>(group, token), values + first, sizeof(F32Group));
        } else {
            encode_group(values + first, balance + first, inputs.at<ByteGroup>(group, token));
        }
    }
}

FIRSTWORD_INLINE void rotate_head(HeadFormat head, float* values) {
    for (int i = 0; i < head.width; i += kLanes) {
        store(values + i, hadamard_lanes(load<Floats>(values + i)));
    }
    for (int distance = kLanes; distance < head.transform_size(); distance *= 2) {
        for (int pair = 0; pair < head.width / 2; pair += kLanes) {
            float* at = values + pair + (pair & -distance);
            const auto low = load<Floats>(at), high = load<Floats>(at + distance);
            store(at, low + high);
            store(at + distance, low - high);
        }
    }
}

template <class Number>
FIRSTWORD_INLINE void store_low(Number* to, Words x) {
    if constexpr (sizeof(Number) == 1) {
        store_low_bytes(to, x);
    } else {
        store(to, __builtin_convertvector(x, Shorts));
    }
}

FIRSTWORD_INLINE float head_scale(HeadFormat head, HeadKind kind, const float* values) {
    const bool bytes = head.number_bytes == 1;
    if (!bytes && kind != HeadKind::kValue) {
        return __builtin_sqrtf(sum_squares(values, head.width)) * (1 / kKeyLength);
    }
    const bool in_pairs = !kExactByteSums && kind == HeadKind::kQuery;  // see kWeightOffset
    Floats peaks{};
    for (int i = 0; i < head.width; i += kLanes) {
        const auto x = load<Floats>(values + i);
        peaks = larger(peaks, magnitude(x));
        if (in_pairs) peaks = larger(peaks, magnitude(x + exchange<1>(x, EachLane{})));
    }
    return largest_lane(peaks) * (bytes ? 1.0f / kLargestByte : 1.0f / kLargestShortValue);
}

Scale quantize_head(HeadFormat head, HeadKind kind, float* values, std::byte* numbers) {
    rotate_head(head, values);
    const float scale = larger(head_scale(head, kind, values), kSmallestScale), inverse = 1 / scale;
    const bool bytes = head.number_bytes == 1;
    const uint32_t offset = bytes && kind == HeadKind::kKey ? kWeightOffset : 0;
    Words sums{};
    for (int i = 0; i < head.width; i += kLanes) {
        const Words rounded = round_product(load<Floats>(values + i), inverse) - kRounderBits;
        sums += rounded;
        if (bytes) store_low(numbers + i, rounded + offset);
        if (!bytes) store_low(reinterpret_cast<int16_t*>(numbers) + i, rounded);
    }
    return {scale, int32_t(-kWeightOffset * sum_lanes(sums))};
}

}  // namespace
}  // namespace firstword
