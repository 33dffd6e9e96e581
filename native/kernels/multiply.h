// Panels of weights times many tokens. A tile comes from memory once, stays in the first-level
// cache while every token passes over it, and is never needed again in this step.
#pragma once

#include "simd/vectors.h"

namespace firstword {
namespace {

// Calls body.template operator()<size>(first) on runs of at most `most` that cover [first, end).
template <int kMost, class Body>
FIRSTWORD_INLINE void in_runs(int first, int end, Body body, int most = kMost) {
    if (kMost <= most) {
        for (; first + kMost <= end; first += kMost) body.template operator()<kMost>(first);
    }
    if constexpr (kMost > 1) {
        if (first < end) in_runs<kMost - 1>(first, end, body, most);
    }
}

// A tile a little wider than the default is faster on some CPUs, so `firstword tune` times it.
constexpr int kWidestTile = kTileTokens + divide_up(kTileTokens, 6);

// A decode step is bound by memory bandwidth, which is highest when one cache line at a time is
// prefetched from just far enough ahead to cover the latency.
constexpr int kPrefetchAheadBytes = 768;

FIRSTWORD_INLINE void prefetch(const void* address, int bytes_ahead) {
    __builtin_prefetch(static_cast<const char*>(address) + bytes_ahead);
}

struct StoredLevels {
    uint8_t bytes[16];
    constexpr StoredLevels() : bytes() {
        for (int i = 0; i < 16; ++i) bytes[i] = static_cast<uint8_t>(kQ4Levels[i] + kWeightOffset);
    }
};
constexpr StoredLevels kStoredLevels;

FIRSTWORD_INLINE Ints load_quads(const Q8Tile& tile, int quad, int vector) {
    return load<Ints>(tile.quads[quad][vector * kLanes]);
}

FIRSTWORD_INLINE Ints load_quads(const Q4Tile& tile, int quad, int vector) {
    const auto pairs = load<Words>(tile.quad_pairs[quad / 2][vector * kLanes]);
    return look_up_bytes(kStoredLevels.bytes, Ints(pairs >> (quad % 2 * 4) & 0x0F0F0F0Fu));
}

// The tiles of one group in neighbouring panels, and where their sums go.
template <int kPanels, class Tile>
struct Tiles {
    const Tile* first;
    int stride;  // from one panel's tile to the next one's
    float (*sums)[kPanelRows];
    int sums_stride;

    FIRSTWORD_INLINE const Tile& tile(int vector) const {
        return first[vector / kPanelVectors * stride];
    }
    FIRSTWORD_INLINE float* sum(int token, int vector) const {
        return sums[vector / kPanelVectors * sums_stride + token] + vector % kPanelVectors * kLanes;
    }
};

// For the tokens from `first` on. Leaves the weights in `unpacked`, if that is given.
template <int kTokens, bool kMemoryBound, int kPanels, class Tile>
FIRSTWORD_INLINE void add_products(const Tiles<kPanels, Tile> tiles, const ByteGroup* inputs,
                                   int first, Q8Tile* unpacked = nullptr) {
    constexpr int kVectors = kPanels * kPanelVectors;
    inputs += first;
    ByteSums exact[kTokens][kVectors];
    FIRSTWORD_UNROLL
    for (int token = 0; token < kTokens; ++token) {
        FIRSTWORD_UNROLL
        for (ByteSums& sum : exact[token]) sum.start(inputs[token]);
    }
    FIRSTWORD_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
        Ints weights[kVectors];
        FIRSTWORD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
            const int part = v % kPanelVectors;
            if (kMemoryBound && part == 0 && quad * 64 < int{sizeof(Tile)}) {
                prefetch(&tiles.tile(v), kPrefetchAheadBytes + quad * 64);
            }
            weights[v] = load_quads(tiles.tile(v), quad, part);
            if (unpacked) store(unpacked[v / kPanelVectors].quads[quad][part * kLanes], weights[v]);
        }
        FIRSTWORD_UNROLL
        for (int token = 0; token < kTokens; ++token) {
            const Ints input = splat_word(inputs[token].quads[quad]);
            FIRSTWORD_UNROLL
            for (int v = 0; v < kVectors; ++v) exact[token][v].add(weights[v], input);
        }
    }
    FIRSTWORD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
        const Floats scales = load_bfloat16(tiles.tile(v).scales + v % kPanelVectors * kLanes);
        FIRSTWORD_UNROLL
        for (int token = 0; token < kTokens; ++token) {
            float* sum = tiles.sum(first + token, v);
            store(sum, multiply_add(to_floats(exact[token][v].total()),
                                    scales * inputs[token].scale, load<Floats>(sum)));
        }
    }
}

template <int kTokens, bool>
FIRSTWORD_INLINE void add_products(const Tiles<1, F32Tile> tiles, const F32Group* inputs,
                                   int first) {
    Floats partial[kTokens][kPanelVectors] = {};
    for (int column = 0; column < kGroupSize; ++column) {
        FIRSTWORD_UNROLL
        for (int token = 0; token < kTokens; ++token) {
            FIRSTWORD_UNROLL
            for (int v = 0; v < kPanelVectors; ++v) {
                partial[token][v] =
                    multiply_add(load<Floats>(tiles.first->weights[column] + v * kLanes),
                                 splat(inputs[first + token].values[column]), partial[token][v]);
            }
        }
    }
    FIRSTWORD_UNROLL
    for (int token = 0; token < kTokens; ++token) {
        FIRSTWORD_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
            float* sum = tiles.sum(first + token, v);
            store(sum, load<Floats>(sum) + partial[token][v]);
        }
    }
}

template <int kPanels, class Tile, class Group>
FIRSTWORD_INLINE void add_all_products(const Tiles<kPanels, Tile> tiles, const Group* inputs,
                                       const PanelProduct& product, int first_token = 0) {
    if constexpr (std::is_same_v<Tile, Q4Tile>) {
        // The first tokens unpack the 4-bit weights for all that follow.
        alignas(64) Q8Tile unpacked[kPanels];
        add_products<kTileTokens, false>(tiles, inputs, 0, unpacked);
        for (int i = 0; i < kPanels; ++i) {
            std::memcpy(unpacked[i].scales, tiles.first[i * tiles.stride].scales, 2 * kPanelRows);
        }
        const Tiles<kPanels, Q8Tile> ready{unpacked, 1, tiles.sums, tiles.sums_stride};
        add_all_products(ready, inputs, product, kTileTokens);
    } else {
        const auto pass = [&]<int kTokens>(int first) {
            asm volatile("" ::: "memory");  // or the tile is hoisted out of the loop, and spilled
            add_products<kTokens, false>(tiles, inputs, first);
        };
        const int most = product.tile_tokens ? product.tile_tokens : kTileTokens;
        in_runs<kWidestTile>(first_token, product.tokens, pass, most);
    }
}

template <int kPanels, class Tile, class Group>
void multiply_panels(const PanelProduct product, int panel) {
    const auto tiles = [&](int group) {
        return Tiles<kPanels, Tile>{
            static_cast<const Tile*>(product.tiles) + panel * product.groups + group,
            product.groups, product.sums + panel * product.tokens, product.tokens};
    };
    const auto inputs = [&](int group) {
        return static_cast<const Group*>(product.inputs) + group * product.input_stride;
    };
    if (product.tokens <= kTileTokens) {
        return in_runs<kTileTokens>(0, product.tokens, [&]<int kTokens>(int) {
            for (int group = 0; group < product.groups; ++group) {
                add_products<kTokens, true>(tiles(group), inputs(group), 0);
            }
        });
    }
    for (int group = 0; group < product.groups; ++group) {
        for (int i = 0; i < kPanels; ++i) {
            const Tile* next = tiles(group + 1).first + i * product.groups;
            FIRSTWORD_UNROLL
            for (int line = 0; line < int{sizeof(Tile)}; line += 64) prefetch(next, line);
        }
        add_all_products(tiles(group), inputs(group), product);
    }
}

template <int kMostPanels, class Tile, class Group>
void multiply_all(const PanelProduct& product) {
    std::memset(product.sums, 0, product.panels * product.tokens * sizeof *product.sums);
    in_runs<kMostPanels>(0, product.panels, [&]<int kPanels>(int panel) {
        multiply_panels<kPanels, Tile, Group>(product, panel);
    });
}

void multiply(Format format, const PanelProduct& product) {
    if (format == Format::kF32) multiply_all<1, F32Tile, F32Group>(product);
    if (format == Format::kQ8) multiply_all<kTilePanels, Q8Tile, ByteGroup>(product);
    if (format == Format::kQ4) multiply_all<kTilePanels, Q4Tile, ByteGroup>(product);
}

}  // namespace
}  // namespace firstword
