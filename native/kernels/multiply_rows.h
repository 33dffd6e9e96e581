// Products in kQ8Rows. A tile's sums stay in registers from the first column to the last.
#pragma once

#include "kernels/product.h"

namespace firstword {
namespace {

FIRSTWORD_INLINE Floats dequantize(Ints total, const Panels<RowTile>& panels, int row,
                                   const Scale& input) {
    const auto* scales = reinterpret_cast<const RowScales*>(panels.tiles[row / kPanelRows]) - 1;
    return to_floats(total) * (load<Floats>(scales->scales + row % kPanelRows) * input.scale);
}

// The only pass prefetches its own weights, and one of several prefetches the next product's.
template <int kTokens, bool kOnlyPass>
FIRSTWORD_KERNEL void multiply_row_tile(const Product& product, int panel, int first,
                                        WeightPrefetch& prefetching, ProductRow* sums) {
    const Panels<RowTile> panels(product);
    if (kTilePanels == kProductPanels) panel = 0;  // as it is, but the compiler cannot know
    const Scale* scales = product.inputs.scales + first;
    WeightPrefetch next = prefetching;  // a copy stays in registers
    ByteSums exact[kTokens][kTileVectors];
    FOR_EACH_SUM(token, kTokens, v) exact[token][v].start(scales[token].sum_start);
    for (int group = 0; group < product.groups; ++group) {
        const RowGroup* inputs = product.inputs.at<RowGroup>(group, first);
        const auto weights = [&](size_t quad, int v) {
            const auto& line = panels.tiles[panel + v / kPanelVectors][group].quads[quad];
            if (kOnlyPass && v % kPanelVectors == 0) prefetch(line, kPrefetchAheadBytes);
            if (!kOnlyPass && v == 0) next.fetch_line(kTilePanels * sizeof line);
            return as_operand(load<Ints>(line + v % kPanelVectors * kLanes));
        };
        add_products<kQuads>(exact, weights,
                             [&](size_t quad, int token) { return inputs[token].quads[quad]; });
    }
    prefetching = next;
    FOR_EACH_SUM(token, kTokens, v) {
        const int row = panel * kPanelRows + v * kLanes;
        store(sums[token] + row, dequantize(exact[token][v].total(), panels, row, scales[token]));
    }
}

template <int kTokens, bool kOnlyPass>
void multiply_row_pass(const Product& product, int first, WeightPrefetch& next) {
    alignas(64) ProductRow sums[kTokens];
    prefetch_outputs(product, first, kTokens);
    for (int panel = 0; panel < product.panels; panel += kTilePanels) {
        multiply_row_tile<kTokens, kOnlyPass>(product, panel, first, next, sums);
    }
    write_products(product, sums, first, kTokens);
}

inline void multiply_rows(const Product& product) {
    WeightPrefetch next(product, divide_up(product.tokens, kTileTokens));
    if (product.tokens <= kTileTokens) {
        return with_size<kTileTokens>(product.tokens, [&]<int kTokens>() {
            multiply_row_pass<kTokens, true>(product, 0, next);
        });
    }
    in_runs<kTileTokens>(0, product.tokens, [&]<int kTokens>(int first) {
        multiply_row_pass<kTokens, false>(product, first, next);
    });
}

}  // namespace
}  // namespace firstword
