// Arm's i8mm: Graviton 3 and Apple's M2 and later. It multiplies kQ8Rows, and NEON does the rest.
#include "simd/neon.h"

#include "kernels/multiply_rows.h"

namespace firstword {

extern const Kernels kNeonKernels;

namespace {

// One instruction multiplies 2 rows by 2 tokens over 8 columns. 3 pairs of tokens x 8 pairs of
// rows, the three inputs and four of weights fill 31 of the 32 registers.
constexpr int kTokenPairs = 3, kRowPairs = kPanelRows / 2;
constexpr int kTokensAtOnce = 2 * kTokenPairs;

// The sums are exact, so a token gets the same bits here as from the dot product.
FIRSTWORD_KERNEL void multiply_pairs(const Product& product, int panel, int first, int count,
                                     WeightPrefetch& next, ProductRow* sums) {
    const Panels<RowTile> panels(product);
    int32x4_t exact[kTokenPairs][kRowPairs] = {};  // [row][token] in each
    for (int group = 0; group < product.groups; ++group) {
        const RowGroup* inputs = product.inputs.at<RowGroup>(group, first);
        const RowTile& tile = panels.tiles[panel][group];
        next.fetch_lines(sizeof tile);
        for (int quad = 0; quad < kQuads; quad += 2) {
            int8x16_t tokens[kTokenPairs];
            FIRSTWORD_UNROLL
            for (int t = 0; t < kTokenPairs; ++t) {
                tokens[t] = vcombine_s8(load<int8x8_t>(inputs[2 * t].quads + quad),
                                        load<int8x8_t>(inputs[2 * t + 1].quads + quad));
            }
            FIRSTWORD_UNROLL
            for (int r = 0; r < kRowPairs; r += 2) {
                const auto low = load<uint32x4_t>(tile.quads[quad] + 2 * r);
                const auto high = load<uint32x4_t>(tile.quads[quad + 1] + 2 * r);
                const auto rows = uint8x16_t(vzip1q_u32(low, high));
                const auto later_rows = uint8x16_t(vzip2q_u32(low, high));
                FIRSTWORD_UNROLL
                for (int t = 0; t < kTokenPairs; ++t) {
                    exact[t][r] = vusmmlaq_s32(exact[t][r], rows, tokens[t]);
                    exact[t][r + 1] = vusmmlaq_s32(exact[t][r + 1], later_rows, tokens[t]);
                }
            }
        }
    }
    FIRSTWORD_UNROLL
    for (int token = 0; token < kTokensAtOnce; ++token) {
        if (token >= count) break;
        const Scale& input = product.inputs.scales[first + token];
        FIRSTWORD_UNROLL
        for (int r = 0; r < kRowPairs; r += 2) {
            const int32x4x2_t by_token = vuzpq_s32(exact[token / 2][r], exact[token / 2][r + 1]);
            const Ints total = Ints(Words(by_token.val[token % 2]) + uint32_t(input.sum_start));
            const int row = panel * kPanelRows + 2 * r;
            store(sums[token] + row, dequantize(total, panels, row, input));
        }
    }
}

void multiply(const Product& product) {
    if (product.format != Format::kQ8Rows || product.tokens < kTokensAtOnce) {
        return kNeonKernels.multiply(product);
    }
    WeightPrefetch next(product, divide_up(product.tokens, kTokensAtOnce));
    for (int first = 0; first < product.tokens; first += kTokensAtOnce) {
        alignas(64) ProductRow sums[kTokensAtOnce];
        const int count = smaller(kTokensAtOnce, product.tokens - first);
        for (int panel = 0; panel < product.panels; ++panel) {
            multiply_pairs(product, panel, first, count, next, sums);
        }
        write_products(product, sums, first, count);
    }
}

}  // namespace

extern constexpr void (*kI8mmMultiply)(const Product&) = multiply;

}  // namespace firstword
