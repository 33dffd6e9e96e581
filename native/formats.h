// How weights, activations, keys and values lie in memory. Every instruction set reads the same
// bytes, so a packed file does not depend on the CPU that made it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace firstword {

constexpr int divide_up(int value, int unit) { return (value + unit - 1) / unit; }
constexpr int round_up(int value, int unit) { return divide_up(value, unit) * unit; }

// ---- Matrices ----
//
// A matrix is cut into panels of 16 rows, and a panel into tiles of 64 columns. Within a tile each
// 32-bit vector lane belongs to one row, so a product needs no horizontal sum.

enum class Format { kF32, kQ8, kQ4 };

constexpr int kPanelRows = 16;
constexpr int kGroupSize = 64;  // inputs that share a Hadamard transform and a scale
constexpr int kQuads = kGroupSize / 4;

// A quad is the four bytes of one 32-bit lane. Byte b of quad q holds element q + 16 b of its
// group, so whole vectors pack by shifts alone.
constexpr int element_at(int quad, int byte) { return quad + kQuads * byte; }

// AVX2 multiplies bytes into 16-bit sums, and widening those to 32 bits costs as much again, so we
// widen only once a group. Each half of a group is a chain: 32 products summed in one 16-bit lane.
// Scales keep a half's L2 norm within 181, in weights w and in activations x. By Cauchy-Schwarz,
// |w . x| <= |w| |x| <= 181^2 = 32,761, which fits an int16 whatever the data.
constexpr int kChainSize = kGroupSize / 2;
constexpr float kChainLength = 181;
constexpr float kChainLengthUnrounded = 178;  // rounding adds at most sqrt(32) / 2

// x86 wants one operand unsigned, so a weight is stored as w + 128. Partial sums then wrap around
// harmlessly, but vpmaddubsw saturates each pair of products, so a pair of activations must keep
// |a + b| <= 32,767 / 255.
constexpr int kWeightOffset = 128;
constexpr int kLargestByte = 127;

struct F32Tile {
    float weights[kGroupSize][kPanelRows];
};

struct Q8Tile {
    uint8_t quads[kQuads][kPanelRows][4];
    uint16_t scales[kPanelRows];  // bfloat16
};

// A byte holds two indexes into kQ4Levels: the low half for quad 2 i, the high half for 2 i + 1.
struct Q4Tile {
    uint8_t quad_pairs[kQuads / 2][kPanelRows][4];
    uint16_t scales[kPanelRows];  // bfloat16
};

// Close to the best 16 levels for a Gaussian, which a group resembles after the Hadamard transform.
// They are asymmetric, so a negative scale gives a second set to try. 31 sqrt(32) <= kChainLength.
constexpr int8_t kQ4Levels[16] = {-31, -23, -18, -14, -10, -7, -4, -1, 2, 5, 8, 11, 15, 19, 24, 31};

// The inputs of a matrix lie group by group, and token by token within a group.
struct F32Group {
    float values[kGroupSize];
};

struct ByteGroup {
    int8_t quads[kQuads][4];
    uint16_t chain_starts[2];  // -128 times a chain's sum, modulo 2^16: cancels the weights' offset
    int32_t sum_start;         // the same for the whole group, where sums have 32 bits
    float scale;
};

constexpr size_t tile_bytes(Format format) {
    return format == Format::kF32  ? sizeof(F32Tile)
           : format == Format::kQ8 ? sizeof(Q8Tile)
                                   : sizeof(Q4Tile);
}

// ---- Attention ----
//
// Queries, keys and values are 16-bit integers with a scale each. That is finer than float16, and
// integer multiply-adds run at twice the rate of float ones.

constexpr int kPageTokens = 16;
constexpr int kSpanPages = 16;
constexpr int kSpanTokens = kSpanPages * kPageTokens;  // attention splits only at multiples of this
constexpr int kLargestHead = 256;

// The L2 norms to which vectors are scaled. They keep every sum within 31 bits.
constexpr float kKeyLength = 32000;  // queries too
constexpr float kValueLength = 8191;
constexpr float kLargestWeightSum = 260000;  // of a span's attention weights: 2^31 / kValueLength

// One head's share of one layer of one page. `width` is the head size, rounded up to 16.
//   keys    [width / 2][token][2]          a lane is a token
//   values  [width / 16][token / 2][16][2] a lane is a dimension
struct HeadPage {
    float key_scales[kPageTokens];
    float value_scales[kPageTokens];

    static constexpr size_t bytes(int width) {
        return sizeof(HeadPage) + 2 * sizeof(int16_t) * kPageTokens * width;
    }
    static constexpr int key_index(int token, int dimension) {
        return (dimension / 2 * kPageTokens + token) * 2 + dimension % 2;
    }
    static constexpr int value_index(int width, int token, int dimension) {
        return kPageTokens * width + dimension / 16 * kPageTokens * 16 +
               (token / 2 * 16 + dimension % 16) * 2 + token % 2;
    }
    int16_t* shorts() { return reinterpret_cast<int16_t*>(this + 1); }
    const int16_t* shorts() const { return reinterpret_cast<const int16_t*>(this + 1); }
};

}  // namespace firstword
