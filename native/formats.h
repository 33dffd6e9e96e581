// How weights, activations, keys and values lie in memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace firstword {

constexpr int divide_up(int value, int unit) { return (value + unit - 1) / unit; }
constexpr int round_up(int value, int unit) { return divide_up(value, unit) * unit; }

// ---- Matrices ----
//
// A matrix is cut into panels of 16 rows, and a panel into tiles of 64 columns. Within a tile each
// 32-bit vector lane belongs to one row, so a product needs no horizontal sum.

// kQ8Rows has one scale for a row of weights, and one for a token's inputs, so that a whole dot
// product is a single integer sum. It needs a CPU that multiplies bytes into 32-bit sums. kQ8 and
// kQ4 have a scale for each group, and run anywhere.
enum class Format { kF32, kQ8, kQ4, kQ8Rows };

constexpr int kPanelRows = 16;
constexpr int kGroupSize = 64;  // inputs that share a Hadamard transform
constexpr int kQuads = kGroupSize / 4;

// A quad is the four bytes of one 32-bit lane. Byte b of quad q holds element q + 16 b of its
// group, so whole vectors pack by shifts alone.
constexpr int element_at(int quad, int byte) { return quad + kQuads * byte; }

// Without VNNI, x86 multiplies bytes into 16-bit sums. Widening those costs half as much again, so
// we widen only once a group. Each half of a group is a chain: 32 products in one 16-bit lane.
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

// A panel of kQ8Rows is a RowScales, and then its tiles.
struct RowScales {
    float scales[kPanelRows];
};

struct RowTile {
    uint8_t quads[kQuads][kPanelRows][4];
};

constexpr int kMostColumns = 1 << 17;  // 2^31 / kLargestByte^2: a whole row's sum fits an int32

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

struct RowGroup {
    int8_t quads[kQuads][4];
};

// Of a whole vector of integers: a token's RowGroups, or one head.
struct Scale {
    float scale;
    int32_t sum_start;  // -128 times their sum: cancels the other operand's offset
};

constexpr size_t panel_bytes(Format format, int groups) {
    return format == Format::kF32  ? groups * sizeof(F32Tile)
           : format == Format::kQ8 ? groups * sizeof(Q8Tile)
           : format == Format::kQ4 ? groups * sizeof(Q4Tile)
                                   : groups * sizeof(RowTile) + sizeof(RowScales);
}

constexpr size_t input_group_bytes(Format format) {
    return format == Format::kF32      ? sizeof(F32Group)
           : format == Format::kQ8Rows ? sizeof(RowGroup)
                                       : sizeof(ByteGroup);
}

// ---- Attention ----
//
// Queries, keys and values are Hadamard-transformed, and rounded to integers of 8 or 16 bits with a
// scale each. So are the softmax weights, with a scale for each block of keys.

constexpr int kPageTokens = 16;
constexpr int kBlockTokens = 64;
constexpr int kSpanPages = 16;
constexpr int kSpanTokens = kSpanPages * kPageTokens;  // attention splits only at multiples of this
constexpr int kLargestHead = 576;

enum class HeadKind { kQuery, kKey, kValue };

// In bytes, keys are the unsigned operand, and are stored as k + 128 like weights. Softmax weights
// are unsigned as they are, and stop at 127 so that no pair of their products saturates.
// In shorts, these limits keep every sum within 31 bits.
constexpr float kKeyLength = 32000;  // the L2 norm of a query or a key
constexpr int kLargestShortValue = 4095;
constexpr int kLargestShortWeight = 8191;  // 2^31 / (kBlockTokens * kLargestShortValue)

struct HeadFormat {
    int width;         // the head size, rounded up to 16
    int number_bytes;  // 1 or 2

    constexpr int bytes() const { return width * number_bytes; }
    // The size of its Hadamard transforms: the largest power of two that divides the width.
    constexpr int transform_size() const { return width & -width; }
};

// One head's share of one layer of one page. A word is the n = 4 or 2 numbers of one 32-bit lane.
//   keys    [width / n][token][n]           a lane is a token
//   values  [width / 16][token / n][16][n]  a lane is a dimension
struct HeadPage {
    float key_scales[kPageTokens];
    float value_scales[kPageTokens];

    static constexpr size_t bytes(HeadFormat head) {
        return sizeof(HeadPage) + 2 * kPageTokens * head.bytes();
    }
    template <class Number>
    static constexpr int key_index(int token, int dimension) {
        constexpr int n = 4 / sizeof(Number);
        return (dimension / n * kPageTokens + token) * n + dimension % n;
    }
    template <class Number>
    static constexpr int value_index(int width, int token, int dimension) {
        constexpr int n = 4 / sizeof(Number);
        return kPageTokens * (width + dimension / 16 * 16) + (token / n * 16 + dimension % 16) * n +
               token % n;
    }
    template <class Number>
    Number* numbers() {
        return reinterpret_cast<Number*>(this + 1);
    }
    template <class Number>
    const Number* numbers() const {
        return reinterpret_cast<const Number*>(this + 1);
    }

    template <class Number>
    void write(int token, int width, const Number* key, const Number* value) {
        constexpr int n = 4 / sizeof(Number);
        for (int base = 0; base < width; base += 16) {
            Number* keys = numbers<Number>() + key_index<Number>(token, base);
            Number* values = numbers<Number>() + value_index<Number>(width, token, base);
            for (int i = 0; i < 16; i += n) std::memcpy(keys + i * kPageTokens, key + base + i, 4);
            for (int i = 0; i < 16; ++i) values[n * i] = value[base + i];
        }
    }
};

}  // namespace firstword
