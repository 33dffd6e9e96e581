// Wrappers for Arm NEON with the dot product.
#pragma once

#include <arm_neon.h>

#define FIRSTWORD_LANES 4
#include "simd/vectors.h"

namespace firstword {
namespace {

// A panel is four vectors. 5 tokens x 4, four of weights and a broadcast fill 25 of 32 registers.
constexpr int kTileTokens = 5;
constexpr int kTilePanels = 1;
constexpr bool kExactByteSums = true;

FIRSTWORD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FIRSTWORD_INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }

FIRSTWORD_INLINE Floats load_bfloat16(const uint16_t* from) {
    return Floats(vshll_n_u16(vld1_u16(from), 16));
}

FIRSTWORD_INLINE Ints look_up_bytes(const void* table, Ints indexes) {
    return Ints(vqtbl1q_u8(load<uint8x16_t>(table), uint8x16_t(indexes)));
}

FIRSTWORD_INLINE void store_low_bytes(void* to, Words x) {
    store(to, look_up_bytes(&x, Ints{0x0C080400})[0]);
}

// Both operands are signed here. Flipping the top bit takes the offset off, so no start is needed.
FIRSTWORD_INLINE Ints as_operand(Ints offset_bytes) {
    return Ints(Words(offset_bytes) ^ 0x80808080u);
}

struct ByteSums {
    int32x4_t sums;

    FIRSTWORD_INLINE void start(const auto&...) { sums = vdupq_n_s32(0); }
    FIRSTWORD_INLINE void add(Ints a, Ints b) {
        sums = vdotq_s32(sums, int8x16_t(a), int8x16_t(b));
    }
    FIRSTWORD_INLINE Ints total() const { return sums; }
};

using GroupSums = ByteSums;

// The two shorts of a lane are summed apart, and joined at the end.
struct ShortSums {
    int32x4_t low, high;

    FIRSTWORD_INLINE void start() { low = high = vdupq_n_s32(0); }
    FIRSTWORD_INLINE void add(Ints a, Ints b) {
        low = vmlal_s16(low, vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
        high = vmlal_high_s16(high, int16x8_t(a), int16x8_t(b));
    }
    FIRSTWORD_INLINE Ints total() const { return vpaddq_s32(low, high); }
};

}  // namespace
}  // namespace firstword
