// Wrappers for 256-bit x86.
#pragma once

#define FIRSTWORD_LANES 8
#include "simd/x86.h"

namespace firstword {
namespace {

constexpr int kTilePanels = 1;

FIRSTWORD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm256_fmadd_ps(a, b, c);
}
FIRSTWORD_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }

FIRSTWORD_INLINE Floats load_bfloat16(const uint16_t* from) {
    return Floats(Words(_mm256_cvtepu16_epi32(load<__m128i>(from))) << 16);
}

FIRSTWORD_INLINE Ints look_up_bytes(const void* table, Ints indexes) {
    return Ints(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indexes)));
}

FIRSTWORD_INLINE void store_low_bytes(void* to, Words x) {
    const __m256i halves = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0C080400));
    const __m256i both = _mm256_permutevar8x32_epi32(halves, __m256i(Ints{0, 4}));
    std::memcpy(to, &both, kLanes);
}

FIRSTWORD_INLINE Ints multiply_byte_pairs(Ints a, Ints b) {
    return Ints(_mm256_maddubs_epi16(__m256i(a), __m256i(b)));
}
FIRSTWORD_INLINE Ints multiply_short_pairs(Ints a, Ints b) {
    return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace firstword
