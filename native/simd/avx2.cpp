// AVX2 with FMA: Intel since Haswell, AMD since Zen.
#include <immintrin.h>

#define FIRSTWORD_LANES 8
#include "simd/vectors.h"

namespace firstword {
namespace {

// 5 tokens x 2 vectors: ten sums, two of weights, one broadcast and two products in flight fill 15
// of the 16 registers.
constexpr int kTileTokens = 5;
constexpr int kTilePanels = 1;
constexpr int kTileQueries = 5;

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

// Integer addition is associative, so a compiler may compute all the products first and spill them
// to the stack. This barrier stops that.
FIRSTWORD_INLINE void keep_in_order(__m256i& sums) { asm volatile("" : "+x"(sums)); }

// A lane holds two 16-bit sums, one for each half of the group: see kChainSize.
struct ByteSums {
    __m256i chains;

    FIRSTWORD_INLINE void start(const ByteGroup& group) {
        chains = __m256i(splat_word(group.chain_starts));
    }
    FIRSTWORD_INLINE void add(Ints weights, Ints inputs) {
        chains = _mm256_add_epi16(chains, _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
        keep_in_order(chains);
    }
    FIRSTWORD_INLINE Ints total() const {
        return Ints(_mm256_madd_epi16(chains, _mm256_set1_epi16(1)));
    }
};

struct ShortSums {
    __m256i sums{};

    FIRSTWORD_INLINE void add(Ints a, Ints b) {
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(__m256i(a), __m256i(b)));
        keep_in_order(sums);
    }
    FIRSTWORD_INLINE Ints total() const { return Ints(sums); }
};

}  // namespace
}  // namespace firstword

#include "kernels/vectorized.h"

namespace firstword {
extern constexpr Kernels kAvx2Kernels = vectorized_kernels("avx2");
}
