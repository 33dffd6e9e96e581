// Arm NEON with the dot product: Apple silicon, Graviton 2 and later, Raspberry Pi 5.
#include <arm_neon.h>

#define FIRSTWORD_LANES 4
#include "simd/vectors.h"

namespace firstword {
namespace {

// There are 32 registers. A panel takes four of them, and each int16 sum takes two.
constexpr int kTileTokens = 5;
constexpr int kTilePanels = 1;
constexpr int kTileQueries = 3;

FIRSTWORD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FIRSTWORD_INLINE Floats larger(Floats a, Floats b) { return vmaxq_f32(a, b); }

FIRSTWORD_INLINE Floats load_bfloat16(const uint16_t* from) {
    return Floats(vshll_n_u16(vld1_u16(from), 16));
}

FIRSTWORD_INLINE Ints look_up_bytes(const void* table, Ints indexes) {
    return Ints(vqtbl1q_u8(load<uint8x16_t>(table), uint8x16_t(indexes)));
}

// Both operands are signed here, so flipping the top bit takes the offset off the weights.
struct ByteSums {
    int32x4_t sums;

    FIRSTWORD_INLINE void start(const ByteGroup&) { sums = vdupq_n_s32(0); }
    FIRSTWORD_INLINE void add(Ints weights, Ints inputs) {
        sums = vdotq_s32(sums, int8x16_t(Words(weights) ^ 0x80808080u), int8x16_t(inputs));
    }
    FIRSTWORD_INLINE Ints total() const { return sums; }
};

// The two shorts of a lane are summed apart, and joined at the end.
struct ShortSums {
    int32x4_t low{}, high{};

    FIRSTWORD_INLINE void add(Ints a, Ints b) {
        low = vmlal_s16(low, vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
        high = vmlal_high_s16(high, int16x8_t(a), int16x8_t(b));
    }
    FIRSTWORD_INLINE Ints total() const { return vpaddq_s32(low, high); }
};

}  // namespace
}  // namespace firstword

#include "kernels/vectorized.h"

namespace firstword {
extern constexpr Kernels kNeonKernels = vectorized_kernels("neon-dotprod");
}
