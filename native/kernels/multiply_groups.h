// Products in the formats with a scale for each group, and in floats. A tile of weights stays in
// the first-level cache while the tokens pass over it, and so do their sums.
#pragma once

#include "kernels/product.h"

namespace firstword {
namespace {

constexpr int kTokensAtOnce = 60;  // a multiple of every kTileTokens

struct StoredLevels {
    uint8_t bytes[16];
    constexpr StoredLevels() : bytes() {
        for (int i = 0; i < 16; ++i) bytes[i] = static_cast<uint8_t>(kQ4Levels[i] + kWeightOffset);
    }
};
constexpr StoredLevels kStoredLevels;

FIRSTWORD_INLINE Ints load_quads(const Q8Tile& tile, size_t quad, int vector) {
    return load<Ints>(tile.quads[quad] + vector * kLanes);
}

FIRSTWORD_INLINE Ints load_quads(const Q4Tile& tile, size_t quad, int vector) {
    const auto pairs = load<Words>(tile.quad_pairs[quad / 2] + vector * kLanes);
    return look_up_bytes(kStoredLevels.bytes, Ints(pairs >> (quad % 2 * 4) & 0x0F0F0F0Fu));
}

template <class Tile>
using Tiles = const Tile* [kTilePanels];  // one group of neighbouring panels

// sums[token * kProductRows + row] += tiles . inputs[token]
template <int kTokens, bool kOnlyPass, class Tile>
FIRSTWORD_INLINE void add_group(const Tiles<Tile>& tiles, const ByteGroup* inputs, float* sums) {
    GroupSums exact[kTokens][kTileVectors];
    FOR_EACH_SUM(token, kTokens, v) exact[token][v].start(inputs[token]);
    const auto weights = [&](size_t quad, int v) {
        const Tile& tile = *tiles[v / kPanelVectors];
        if (kOnlyPass && v % kPanelVectors == 0) {
            prefetch(&tile, kPrefetchAheadBytes + quad * (sizeof tile / kQuads));
        }
        return as_operand(load_quads(tile, quad, v % kPanelVectors));
    };
    add_products<kQuads>(exact, weights,
                         [&](size_t quad, int token) { return inputs[token].quads[quad]; });
    Floats scales[kTileVectors];
    FOR_EACH_VECTOR(v) {
        scales[v] = load_bfloat16(tiles[v / kPanelVectors]->scales + v % kPanelVectors * kLanes);
    }
    FOR_EACH_SUM(token, kTokens, v) {
        float* sum = sums + token * kProductRows + v * kLanes;
        store(sum, multiply_add(to_floats(exact[token][v].total()), scales[v] * inputs[token].scale,
                                load<Floats>(sum)));
    }
}

template <int kTokens, bool>
FIRSTWORD_INLINE void add_group(const Tiles<F32Tile>& tiles, const F32Group* inputs, float* sums) {
    Floats partial[kTokens][kTileVectors] = {};
    for (int column = 0; column < kGroupSize; ++column) {
        FOR_EACH_SUM(token, kTokens, v) {
            const float* weights = tiles[v / kPanelVectors]->weights[column];
            partial[token][v] =
                multiply_add(load<Floats>(weights + v % kPanelVectors * kLanes),
                             splat(inputs[token].values[column]), partial[token][v]);
        }
    }
    FOR_EACH_SUM(token, kTokens, v) {
        float* sum = sums + token * kProductRows + v * kLanes;
        store(sum, load<Floats>(sum) + partial[token][v]);
    }
}

template <class Tile, class Group>
FIRSTWORD_KERNEL void add_group_to_all(const Tiles<Tile>& given, const Group* inputs, int tokens,
                                       WeightPrefetch& next, int fetch_bytes, float* sums) {
    Tiles<Tile> tiles;
    for (int i = 0; i < kTilePanels; ++i) tiles[i] = given[i];
    in_runs<kTileTokens>(0, tokens, [&]<int kTokens>(int first) {
        asm volatile("" ::: "memory");  // or the tile is hoisted out of the loop, and spilled
        next.fetch_lines(fetch_bytes);
        add_group<kTokens, false>(tiles, inputs + first, sums + first * kProductRows);
    });
}

// 4-bit weights are unpacked once, for all the tokens.
void add_group_to_all(const Tiles<Q4Tile>& tiles, const ByteGroup* inputs, int tokens,
                      WeightPrefetch& next, int fetch_bytes, float* sums) {
    struct alignas(64) {
        Q8Tile tile;
    } unpacked[kTilePanels];
    Tiles<Q8Tile> ready;
    for (int i = 0; i < kTilePanels; ++i) {
        Q8Tile& tile = unpacked[i].tile;
        FIRSTWORD_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
            for (int v = 0; v < kPanelVectors; ++v) {
                store(tile.quads[quad] + v * kLanes, load_quads(*tiles[i], quad, v));
            }
        }
        std::memcpy(tile.scales, tiles[i]->scales, sizeof tile.scales);
        ready[i] = &tile;
    }
    add_group_to_all(ready, inputs, tokens, next, fetch_bytes, sums);
}

// So few tokens that one pass over the weights serves them all.
template <int kTokens, class Tile>
FIRSTWORD_KERNEL void add_only_pass(const Product& product, int panel, float* sums) {
    const Panels<Tile> panels(product);
    for (int group = 0; group < product.groups; ++group) {
        Tiles<Tile> tiles;
        for (int i = 0; i < kTilePanels; ++i) tiles[i] = panels.tiles[panel + i] + group;
        add_group<kTokens, true>(tiles, product.inputs.at<ByteGroup>(group, 0), sums);
    }
}

template <class Tile, class Group>
void add_panels(const Product& product, int panel, int first, int count, WeightPrefetch& next,
                float* sums) {
    if constexpr (std::is_same_v<Group, ByteGroup>) {
        if (product.tokens <= kTileTokens) {
            return with_size<kTileTokens>(
                count, [&]<int kTokens>() { add_only_pass<kTokens, Tile>(product, panel, sums); });
        }
    }
    const Panels<Tile> panels(product);
    const int share = divide_up(count, product.groups);  // of the outputs, to prefetch with a group
    for (int group = 0; group < product.groups; ++group) {
        Tiles<Tile> tiles;
        for (int i = 0; i < kTilePanels; ++i) {
            tiles[i] = panels.tiles[panel + i] + group;
            FIRSTWORD_UNROLL
            for (size_t at = 0; at < sizeof(Tile); at += kLineBytes) prefetch(tiles[i] + 1, at);
        }
        if (panel == 0) {
            prefetch_outputs(product, first + group * share, smaller(share, count - group * share));
        }
        add_group_to_all(tiles, product.inputs.at<Group>(group, first), count, next,
                         kTilePanels * sizeof(Tile), sums);
    }
}

template <class Tile, class Group>
void multiply_groups(const Product& product) {
    WeightPrefetch next(product, divide_up(product.tokens, kTileTokens));
    for (int first = 0; first < product.tokens; first += kTokensAtOnce) {
        alignas(64) ProductRow sums[kTokensAtOnce];
        const int count = smaller(kTokensAtOnce, product.tokens - first);
        std::memset(sums, 0, count * sizeof *sums);
        for (int panel = 0; panel < product.panels; panel += kTilePanels) {
            add_panels<Tile, Group>(product, panel, first, count, next, *sums + panel * kPanelRows);
        }
        write_products(product, sums, first, count);
    }
}

}  // namespace
}  // namespace firstword
