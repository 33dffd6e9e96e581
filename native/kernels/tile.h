// The register tile that every integer product uses: broadcast words times vectors of lanes.
#pragma once

#include "simd/vectors.h"

namespace firstword {
namespace {

constexpr int kTileVectors = kTilePanels * kPanelVectors;
constexpr int kLineBytes = 64;

FIRSTWORD_INLINE int smaller(int a, int b) { return a < b ? a : b; }

// Calls body.template operator()<size>(first) on runs that cover [first, end): kMost while that
// fits, and then half as many and so on. Each size is a kernel to compile, so there are few.
template <int kMost, class Body>
FIRSTWORD_INLINE void in_runs(int first, int end, const Body& body) {
    for (; first + kMost <= end; first += kMost) body.template operator()<kMost>(first);
    if constexpr (kMost > 1) in_runs<(kMost + 1) / 2>(first, end, body);
}

// Calls body.template operator()<size>(), for a size up to kMost.
template <int kMost, class Body>
FIRSTWORD_INLINE void with_size(int size, const Body& body) {
    if (size == kMost) return body.template operator()<kMost>();
    if constexpr (kMost > 1) with_size<kMost - 1>(size, body);
}

// Loops over the registers of a tile. With a lambda in its place, GCC keeps the tile in memory.
#define FOR_EACH_VECTOR(vector) \
    FIRSTWORD_UNROLL for (int vector = 0; vector < kTileVectors; ++vector)
#define FOR_EACH_SUM(row, rows, vector) \
    FIRSTWORD_UNROLL for (int row = 0; row < rows; ++row) FOR_EACH_VECTOR(vector)

// sums[row][vector] += lanes(word, vector) . *word_of(word, row), for each of kWords words
template <int kWords, class Sums, int kRows, class Lanes, class WordOf>
FIRSTWORD_INLINE void add_products(Sums (&sums)[kRows][kTileVectors], Lanes lanes, WordOf word_of) {
    constexpr int kAtOnce = kRows <= 6 ? 4 : 2;
    _Pragma("GCC unroll 1") for (size_t first = 0; first != kWords; first += kAtOnce) {
        FIRSTWORD_UNROLL
        for (size_t word = 0; word < kAtOnce; ++word) {
            Ints vectors[kTileVectors];
            FOR_EACH_VECTOR(v) vectors[v] = lanes(first + word, v);
            FOR_EACH_SUM(row, kRows, v) {
                sums[row][v].add(vectors[v], splat_word(word_of(first + word, row)));
            }
        }
    }
}

FIRSTWORD_INLINE void prefetch(const void* address, size_t bytes_ahead) {
    __builtin_prefetch(static_cast<const char*>(address) + bytes_ahead);
}

// For what is not needed soon, and would only crowd the first-level cache.
FIRSTWORD_INLINE void prefetch_to_l2(const void* address, size_t bytes_ahead) {
    __builtin_prefetch(static_cast<const char*>(address) + bytes_ahead, 0, 2);
}

}  // namespace
}  // namespace firstword
