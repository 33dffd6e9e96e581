// Wrappers for 512-bit x86.
#pragma once

#define FIRSTWORD_LANES 16
#include "simd/x86.h"

namespace firstword {
namespace {

// A panel is one vector. Broadcasts run at half the rate of dot products, so each serves two
// panels. 12 tokens x 2 panels, two weights and one broadcast fill 27 of the 32 registers.
constexpr int kTilePanels = 2;
constexpr int kTileTokens = 12;

FIRSTWORD_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
    return _mm512_fmadd_ps(a, b, c);
}
FIRSTWORD_INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }

FIRSTWORD_INLINE Floats load_bfloat16(const uint16_t* from) {
    return Floats(__builtin_convertvector(load<Shorts>(from), Words) << 16);
}

FIRSTWORD_INLINE Ints look_up_bytes(const void* table, Ints indexes) {
    return Ints(
        _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), __m512i(indexes)));
}

FIRSTWORD_INLINE void store_low_bytes(void* to, Words x) {
    store(to, _mm512_cvtepi32_epi8(__m512i(x)));
}

FIRSTWORD_INLINE Ints multiply_byte_pairs(Ints a, Ints b) {
    return Ints(_mm512_maddubs_epi16(__m512i(a), __m512i(b)));
}
FIRSTWORD_INLINE Ints multiply_short_pairs(Ints a, Ints b) {
    return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

}  // namespace
}  // namespace firstword
