// Attention over one span, as two integer matrix products with a softmax between them.
#pragma once

#include "kernels/elementwise.h"
#include "kernels/multiply.h"

namespace firstword {
namespace {

static_assert(kPageTokens == kPanelRows, "keys and values are multiplied as panels");

struct PageRange {
    int begin, end;
};

FIRSTWORD_INLINE PageRange pages_seen(const Query& query) {
    return {query.begin / kPageTokens, (query.end + kPageTokens - 1) / kPageTokens};
}

// sums[i] += rows[i][0..16) times the 8 pairs of each panel
template <int kRows, int kPanels>
FIRSTWORD_INLINE void add_eight_pairs(ShortSums (&sums)[kRows][kPanels * kPanelVectors],
                                      const int16_t* const (&panels)[kPanels], int offset,
                                      const int16_t* rows, int row_stride) {
    constexpr int kVectors = kPanels * kPanelVectors;
    FIRSTWORD_UNROLL
    for (int pair = 0; pair < 8; ++pair) {
        Ints lanes[kVectors];
        FIRSTWORD_UNROLL
        for (int v = 0; v < kVectors; ++v) {
            lanes[v] = load<Ints>(panels[v / kPanelVectors] + offset +
                                  2 * (pair * kPanelRows + v % kPanelVectors * kLanes));
        }
        FIRSTWORD_UNROLL
        for (int row = 0; row < kRows; ++row) {
            const Ints both = splat_word(rows + row * row_stride + 2 * pair);
            FIRSTWORD_UNROLL
            for (int v = 0; v < kVectors; ++v) sums[row][v].add(lanes[v], both);
        }
    }
}

// Q K^T for kPages pages from `first` on, without the queries' scales. It prefetches the next
// pages, up to `fetch_end`.
template <int kQueries, int kPages>
FIRSTWORD_INLINE void score(const SpanAttention& span, int first, int fetch_end,
                            const int16_t (*queries)[kLargestHead], float (*scores)[kSpanTokens]) {
    const int16_t* keys[kPages];
    for (int p = 0; p < kPages; ++p) keys[p] = span.pages[first + p]->shorts();
    ShortSums sums[kQueries][kPages * kPanelVectors];
    for (int i = 0; i < span.width; i += 16) {
        for (int p = first + kPages; p < first + 2 * kPages && p < fetch_end; ++p) {
            FIRSTWORD_UNROLL
            for (int line = 0; line < 16; ++line) prefetch(span.pages[p], 64 * (i + line));
        }
        add_eight_pairs(sums, keys, i * kPageTokens, queries[0] + i, kLargestHead);
    }
    FIRSTWORD_UNROLL
    for (int v = 0; v < kPages * kPanelVectors; ++v) {
        const HeadPage& page = *span.pages[first + v / kPanelVectors];
        const auto scales = load<Floats>(page.key_scales + v % kPanelVectors * kLanes);
        FIRSTWORD_UNROLL
        for (int q = 0; q < kQueries; ++q) {
            store(scores[q] + first * kPageTokens + v * kLanes,
                  to_floats(sums[q][v].total()) * scales);
        }
    }
}

// Writes `value` for the masked keys in the query's first and last page.
FIRSTWORD_INLINE void fill_masked(const Query& query, float* row, float value) {
    for (int key = query.begin; key % kPageTokens != 0;) row[--key] = value;
    for (int key = query.end; key % kPageTokens != 0;) row[key++] = value;
}

// weights = int16(2^(score - largest) * value_scale / scale) for one query, and zero for the keys
// of `pages` that it does not see. Returns `scale`.
float softmax(const SpanAttention& span, PageRange pages, const Query& query, float* scores,
              int16_t* weights, Partial& result) {
    const PageRange own = query.begin < query.end ? pages_seen(query) : PageRange{0, 0};
    for (int p = pages.begin; p < pages.end; ++p) {
        if (p < own.begin || p >= own.end)
            std::memset(weights + p * kPageTokens, 0, 2 * kPageTokens);
    }
    result.total = 0;
    if (own.begin == own.end) return 0;

    const int begin = own.begin * kPageTokens, end = own.end * kPageTokens;
    fill_masked(query, scores, -kInfinity);
    const float top = largest(scores + begin, end - begin);

    // A masked key weighs 2^-100, which changes no sum and rounds to a weight of zero.
    Floats totals{}, sums{}, peaks{};
    for (int p = own.begin; p < own.end; ++p) {
        FIRSTWORD_UNROLL
        for (int lane = 0; lane < kPageTokens; lane += kLanes) {
            float* at = scores + p * kPageTokens + lane;
            const Floats weight = power_of_two((load<Floats>(at) - top) * query.scale);
            const Floats scaled = weight * load<Floats>(span.pages[p]->value_scales + lane);
            totals += weight;
            sums += scaled;
            peaks = larger(peaks, scaled);
            store(at, scaled);
        }
    }
    result.largest = top * query.scale;
    result.total = sum_lanes(totals);

    const float scale = larger(
        larger(largest_lane(peaks) * (1.0f / 32767), sum_lanes(sums) * (1 / kLargestWeightSum)),
        kSmallestScale);
    const float inverse = 1 / scale;
    for (int key = begin; key < end; key += kLanes) {
        store(weights + key, to_shorts(load<Floats>(scores + key) * inverse));
    }
    return scale;
}

// weights times V, for 16 * kPanels dimensions from `first` on.
template <int kQueries, int kPanels>
FIRSTWORD_INLINE void sum_values(const SpanAttention& span, PageRange pages, int first,
                                 const int16_t (*weights)[kSpanTokens], const float* scales,
                                 Partial* results) {
    ShortSums sums[kQueries][kPanels * kPanelVectors];
    for (int p = pages.begin; p < pages.end; ++p) {
        const int16_t* values[kPanels];
        for (int i = 0; i < kPanels; ++i)
            values[i] = span.pages[p]->shorts() + 16 * i * kPageTokens;
        add_eight_pairs(sums, values, (span.width + first) * kPageTokens,
                        weights[0] + p * kPageTokens, kSpanTokens);
    }
    FIRSTWORD_UNROLL
    for (int q = 0; q < kQueries; ++q) {
        FIRSTWORD_UNROLL
        for (int v = 0; v < kPanels * kPanelVectors; ++v) {
            store(results[q].mix + first + v * kLanes, to_floats(sums[q][v].total()) * scales[q]);
        }
    }
}

template <int kQueries>
void attend_tile(const SpanAttention& span, int first) {
    alignas(64) int16_t queries[kQueries][kLargestHead];
    alignas(64) float scores[kQueries][kSpanTokens];
    alignas(64) int16_t weights[kQueries][kSpanTokens];
    float scales[kQueries];

    PageRange pages = {kSpanPages, 0};
    for (int q = 0; q < kQueries; ++q) {
        const Query& query = span.queries[first + q];
        for (int i = 0; i < span.width; i += 16) std::memcpy(queries[q] + i, query.values + i, 32);
        if (query.begin >= query.end) continue;
        const PageRange own = pages_seen(query);
        if (own.begin < pages.begin) pages.begin = own.begin;
        if (own.end > pages.end) pages.end = own.end;
    }
    in_runs<kTilePanels>(pages.begin, pages.end, [&]<int kPages>(int page) {
        score<kQueries, kPages>(span, page, first == 0 ? pages.end : 0, queries, scores);
    });
    for (int q = 0; q < kQueries; ++q) {
        scales[q] = softmax(span, pages, span.queries[first + q], scores[q], weights[q],
                            span.results[first + q]);
    }
    in_runs<kTilePanels>(0, span.width / 16, [&]<int kPanels>(int panel) {
        sum_values<kQueries, kPanels>(span, pages, 16 * panel, weights, scales,
                                      span.results + first);
    });
}

void attend(const SpanAttention& span) {
    in_runs<kTileQueries>(0, span.count,
                          [&]<int kQueries>(int first) { attend_tile<kQueries>(span, first); });
}

}  // namespace
}  // namespace firstword
