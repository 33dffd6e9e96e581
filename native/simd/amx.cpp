// AMX: Xeons since Sapphire Rapids. Its tiles multiply kQ8Rows, and AVX-512 does all the rest.
#include "simd/avx512.h"
#include "simd/with_vnni.h"

#include "kernels/multiply_rows.h"

namespace firstword {

extern const Kernels kAvx512VnniKernels;

namespace {

// A tile register is 16 rows of 64 bytes: a RowTile, 16 tokens' RowGroups, or 16 x 16 sums.
constexpr int kTileRows = 16;
constexpr int kTokensAtOnce = 2 * kTileRows;
constexpr int kFewestTokens = 5;  // with fewer, the weights' fetch is the limit for VNNI too
static_assert(kTokensAtOnce <= kInputSlack);

struct alignas(64) TileConfig {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileConfig kTileConfig;

// Registers 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. The sums are exact, so a token
// gets the same bits here as from VNNI.
void multiply_tiles(const Product& product, int first, int count, WeightPrefetch& next) {
    const Panels<RowTile> panels(product);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int group = 0; group < product.groups; ++group) {
        const RowGroup* inputs = product.inputs.at<RowGroup>(group, first);
        _tile_loadd(4, inputs, 64);
        _tile_loadd(6, panels.tiles[0] + group, 64);
        _tile_dpbsud(0, 4, 6);
        _tile_loadd(7, panels.tiles[1] + group, 64);
        _tile_dpbsud(1, 4, 7);
        if (count > kTileRows) {
            _tile_loadd(5, inputs + kTileRows, 64);
            _tile_dpbsud(2, 5, 6);
            _tile_dpbsud(3, 5, 7);
        }
        next.fetch_lines(sizeof(RowTile) * kProductPanels);
    }
    alignas(64) int32_t exact[kTokensAtOnce][kProductRows];
    _tile_stored(0, &exact[0][0], sizeof exact[0]);
    _tile_stored(1, &exact[0][kPanelRows], sizeof exact[0]);
    _tile_stored(2, &exact[kTileRows][0], sizeof exact[0]);
    _tile_stored(3, &exact[kTileRows][kPanelRows], sizeof exact[0]);

    alignas(64) ProductRow sums[kTokensAtOnce];
    for (int token = 0; token < count; ++token) {
        const Scale& input = product.inputs.scales[first + token];
        for (int row = 0; row < kProductRows; row += kLanes) {
            const Ints total = Ints(load<Words>(exact[token] + row) + uint32_t(input.sum_start));
            store(sums[token] + row, dequantize(total, panels, row, input));
        }
    }
    write_products(product, sums, first, count);
}

void multiply(const Product& product) {
    if (product.format != Format::kQ8Rows || product.tokens < kFewestTokens) {
        return kAvx512VnniKernels.multiply(product);
    }
    WeightPrefetch next(product, divide_up(product.tokens, kTokensAtOnce));
    _tile_loadconfig(&kTileConfig);
    for (int first = 0; first < product.tokens; first += kTokensAtOnce) {
        multiply_tiles(product, first, smaller(kTokensAtOnce, product.tokens - first), next);
    }
    _tile_release();
}

}  // namespace

extern constexpr void (*kAmxMultiply)(const Product&) = multiply;

}  // namespace firstword
