// What all matrix products share: where their weights lie, and what becomes of their sums.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/tile.h"

namespace firstword {
namespace {

using ProductRow = float[kProductRows];  // one token's sums

// A decode step is bound by memory bandwidth, which is highest when one cache line at a time is
// prefetched from just far enough ahead to cover the latency.
constexpr int kPrefetchAheadBytes = 768;

// A product's panels. If it has only one, that stands in for the second too.
template <class Tile>
struct Panels {
    const Tile* tiles[kProductPanels];

    FIRSTWORD_INLINE explicit Panels(const Product& product) {
        const size_t bytes = panel_bytes(product.format, product.groups);
        const std::byte* first = product.weights + bytes - product.groups * sizeof(Tile);
        tiles[0] = reinterpret_cast<const Tile*>(first);
        tiles[1] = reinterpret_cast<const Tile*>(first + (product.panels - 1) * bytes);
    }
};

// While a product passes over its own weights `passes` times, this fetches the next one's once.
class WeightPrefetch {
  public:
    FIRSTWORD_INLINE WeightPrefetch(const Product& product, int passes)
        : next_(product.weights + product.panels * panel_bytes(product.format, product.groups)),
          share_(divide_up(kWhole, passes)) {}

    // To keep pace with `bytes` of its own weights, of which there must be at most two lines.
    FIRSTWORD_INLINE void fetch_line(int bytes) {
        prefetch_to_l2(next_, fetched_ / kWhole);
        fetched_ += bytes * share_;
    }
    FIRSTWORD_INLINE void fetch_lines(int bytes) {
        size_t at = fetched_ / kWhole;
        for (fetched_ += bytes * share_; at < fetched_ / kWhole; at += kLineBytes) {
            prefetch_to_l2(next_, at);
        }
    }

  private:
    static constexpr int kWhole = 256;  // share_ and fetched_ are in fixed point
    const std::byte* next_;
    size_t share_, fetched_ = 0;
};

// The outputs are far apart, so the hardware does not foresee them.
FIRSTWORD_INLINE void prefetch_outputs(const Product& product, int first, int count) {
    const int rows = product.write == Write::kGate ? kPanelRows : product.panels * kPanelRows;
    for (int token = first; token < first + count; ++token) {
        for (int row = 0; row < rows; row += kPanelRows) {
            prefetch_to_l2(product.outputs + token * product.output_stride + row, 0);
        }
    }
}

// sums[0] is that of token `first`.
void write_products(const Product& product, const ProductRow* sums, int first, int count) {
    const Write write = product.write;
    const size_t stride = product.output_stride;
    const int rows = write == Write::kGate ? kPanelRows : product.panels * kPanelRows;
    const auto bias = [&](int row) {
        return product.bias ? load<Floats>(product.bias + row) : Floats{};
    };
    for (int row = 0; row < rows; row += kLanes) {
        float* output = product.outputs + first * stride + row;
        const Floats own_bias = bias(row);
        const auto for_each_token = [&](const auto& result) {
            for (int token = 0; token < count; ++token, output += stride) {
                store(output, result(token, load<Floats>(sums[token] + row) + own_bias));
            }
        };
        if (write == Write::kStore) {
            for_each_token([](int, Floats sum) { return sum; });
        } else if (write == Write::kAdd) {
            for_each_token([&](int, Floats sum) { return load<Floats>(output) + sum; });
        } else {
            const Activation activation = product.activation;
            const Floats up_bias = bias(kPanelRows + row);
            for_each_token([&](int token, Floats sum) {
                return gate(activation, sum,
                            load<Floats>(sums[token] + kPanelRows + row) + up_bias);
            });
        }
    }
}

}  // namespace
}  // namespace firstword
