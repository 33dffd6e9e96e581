// Attention over one span, as two integer matrix products with a softmax between them.
#pragma once

#include "kernels/quantize.h"
#include "kernels/tile.h"

namespace firstword {
namespace {

static_assert(kPageTokens == kPanelRows, "keys and values are multiplied as panels");

constexpr int kSpanBlocks = kSpanTokens / kBlockTokens;
constexpr int kBlockPages = kBlockTokens / kPageTokens;

// How queries meet keys, and weights meet values, in each type of number.
template <class Number>
struct Arithmetic;

template <>
struct Arithmetic<int8_t> {
    static constexpr float kLargestWeight = kLargestByte;
    struct Scores : ByteSums {
        FIRSTWORD_INLINE void add(Ints keys, Ints query) { ByteSums::add(as_operand(keys), query); }
    };
    struct Mixes : ByteSums {
        FIRSTWORD_INLINE void add(Ints values, Ints weights) { ByteSums::add(weights, values); }
    };
};

template <>
struct Arithmetic<int16_t> {
    static constexpr float kLargestWeight = kLargestShortWeight;
    struct Scores : ShortSums {
        FIRSTWORD_INLINE void start(int32_t) { ShortSums::start(); }
    };
    using Mixes = ShortSums;
};

// A span's pages lie far apart. This fetches the next span's, an equal share with each call.
class PagePrefetch {
  public:
    PagePrefetch(const SpanAttention& attention, int calls)
        : span_(*attention.next),
          page_bytes_(HeadPage::bytes(attention.head)),
          share_(divide_up((span_.end - span_.begin) * page_bytes_ / kLineBytes, calls)),
          page_(span_.begin) {}

    FIRSTWORD_INLINE void fetch_share() {
        for (int bytes = share_ * kLineBytes; bytes > 0 && page_ < span_.end;) {
            const int end = smaller(page_bytes_, offset_ + bytes);
            for (int at = offset_; at < end; at += kLineBytes)
                prefetch_to_l2(span_.pages[page_], at);
            bytes -= end - offset_;
            page_ += end == page_bytes_;
            offset_ = end == page_bytes_ ? 0 : end;
        }
    }

  private:
    const SpanPages& span_;
    const int page_bytes_, share_;
    int page_, offset_ = 0;
};

// The working memory of one tile of queries. Only the pages in [begin, end) matter to any of them.
template <class Number>
struct alignas(64) QueryTile {
    Number queries[kTileTokens][kLargestHead];
    float scores[kTileTokens][kSpanTokens + kPageTokens];
    Number weights[kTileTokens][kSpanTokens];
    float mixes[kTileTokens][kLargestHead];
    float value_scales[kSpanTokens];
    float weight_scales[kTileTokens][kSpanBlocks];
    int32_t sum_starts[kTileTokens];
    int begin, end;
};

// scores = Q K^T, without the queries' scales
template <int kQueries, class Number>
FIRSTWORD_KERNEL void score(const SpanAttention& attention, QueryTile<Number>& tile,
                            PagePrefetch& next) {
    constexpr int n = 4 / sizeof(Number);
    for (int first = tile.begin; first < tile.end; first += kTilePanels) {
        next.fetch_share();
        const HeadPage* pages[kTilePanels];
        for (int i = 0; i < kTilePanels; ++i) {
            pages[i] = attention.span->pages[smaller(first + i, tile.end - 1)];
        }
        typename Arithmetic<Number>::Scores sums[kQueries][kTileVectors];
        FOR_EACH_SUM(q, kQueries, v) sums[q][v].start(tile.sum_starts[q]);
        int base = 0;
        do {
            const auto keys = [&](size_t word, int v) {
                const Number* numbers = pages[v / kPanelVectors]->template numbers<Number>();
                return load<Ints>(numbers + (base + word * n) * kPageTokens +
                                  v % kPanelVectors * kLanes * n);
            };
            add_products<16 / n>(
                sums, keys, [&](size_t word, int q) { return tile.queries[q] + base + word * n; });
        } while ((base += 16) < attention.head.width);
        Floats scales[kTileVectors];
        FOR_EACH_VECTOR(v) {
            scales[v] =
                load<Floats>(pages[v / kPanelVectors]->key_scales + v % kPanelVectors * kLanes);
        }
        FOR_EACH_SUM(q, kQueries, v) {
            store(tile.scores[q] + first * kPageTokens + v * kLanes,
                  to_floats(sums[q][v].total()) * scales[v]);
        }
    }
}

// Each stage of the softmax passes over all the queries before the next begins. A stage ends in a
// reduction across lanes, which is slow unless the next query's work can go on meanwhile.

constexpr int kBlockVectors = kBlockTokens / kLanes;

struct Blocks {
    int begin, end;
};

FIRSTWORD_INLINE Blocks blocks_seen(const Query& query) {
    if (query.begin >= query.end) return {0, 0};
    return {query.begin / kBlockTokens, divide_up(query.end, kBlockTokens)};
}

// Masks the keys of the query's first and last block that it does not see. Returns `largest`.
FIRSTWORD_INLINE float find_largest(const Query& query, float* scores) {
    const auto [begin, end] = blocks_seen(query);
    if (begin == end) return 0;
    for (int key = begin * kBlockTokens; key < query.begin; ++key) scores[key] = -kInfinity;
    for (int key = query.end; key < end * kBlockTokens; ++key) scores[key] = -kInfinity;
    Floats tops[2] = {splat(-kInfinity), splat(-kInfinity)};
    for (int block = begin; block < end; ++block) {
        FIRSTWORD_UNROLL
        for (int i = 0; i < kBlockVectors; ++i) {
            tops[i % 2] =
                larger(tops[i % 2], load<Floats>(scores + block * kBlockTokens + i * kLanes));
        }
    }
    return __builtin_ceilf(largest_lane(larger(tops[0], tops[1])) * query.scale.scale);
}

// The largest lane of each of four vectors, in the first four lanes of one.
FIRSTWORD_INLINE Floats largest_of_each(const Floats (&x)[4]) {
    const auto join = []<int kDistance>(Floats a, Floats b) {
        const auto second = (lane_numbers(EachLane{}) & kDistance) != 0;
        return larger(second ? b : a, exchange<kDistance>(second ? a : b, EachLane{}));
    };
    Floats all = join.operator()<2>(join.operator()<1>(x[0], x[1]), join.operator()<1>(x[2], x[3]));
    if constexpr (kLanes > 4) all = larger(all, exchange<4>(all, EachLane{}));
    if constexpr (kLanes > 8) all = larger(all, exchange<8>(all, EachLane{}));
    return all;
}

// scores = 2^(score - largest) * value_scale, and peaks = the largest in each block. Returns
// `total`. A masked key weighs 2^kLeastExponent, which changes no sum and rounds to a weight of
// zero.
template <bool kRough>
FIRSTWORD_INLINE float exponentiate(const Query& query, float largest, const float* value_scales,
                                    float* scores, float (&peaks)[kSpanBlocks]) {
    const Floats scale = splat(query.scale.scale), rounder = splat(kRounder - largest);
    const Floats floor = splat((largest + kLeastExponent) / query.scale.scale);
    const auto [begin, end] = blocks_seen(query);
    Floats totals{}, tops[kSpanBlocks] = {};
    FIRSTWORD_UNROLL
    for (int block = 0; block < kSpanBlocks; ++block) {
        if (block < begin || block >= end) continue;
        tops[block] = splat(kSmallestScale);
        FIRSTWORD_UNROLL
        for (int i = 0; i < kBlockVectors; ++i) {
            const int key = block * kBlockTokens + i * kLanes;
            const Floats score = larger(load<Floats>(scores + key), floor);
            const Floats rounded = multiply_add(score, scale, rounder);
            const Floats weight =
                power_of_two<kRough>(rounded, multiply_add(score, scale, rounder - rounded));
            const Floats scaled = weight * load<Floats>(value_scales + key);
            totals += weight;
            tops[block] = larger(tops[block], scaled);
            store(scores + key, scaled);
        }
    }
    const Floats each = largest_of_each(tops);
    std::memcpy(peaks, &each, sizeof peaks);
    return sum_lanes(totals);
}

// weights = round(2^(score - largest) * value_scale / weight_scale)
template <class Number>
FIRSTWORD_KERNEL void softmax(const Query* queries, int count, QueryTile<Number>& tile,
                              Partial* results) {
    for (int q = 0; q < count; ++q) {
        results[q] = {find_largest(queries[q], tile.scores[q]), 0, tile.mixes[q]};
    }
    for (int q = 0; q < count; ++q) {
        results[q].total =
            exponentiate<sizeof(Number) == 1>(queries[q], results[q].largest, tile.value_scales,
                                              tile.scores[q], tile.weight_scales[q]);
    }
    for (int q = 0; q < count; ++q) {
        const auto [begin, end] = blocks_seen(queries[q]);
        for (int block = begin; block < end; ++block) {
            const float scale = tile.weight_scales[q][block] *=
                1 / Arithmetic<Number>::kLargestWeight;
            FIRSTWORD_UNROLL
            for (int i = 0; i < kBlockVectors; ++i) {
                const int key = block * kBlockTokens + i * kLanes;
                store_low(tile.weights[q] + key,
                          round_product(load<Floats>(tile.scores[q] + key), 1 / scale));
            }
        }
    }
}

// mixes = weights V. A block that a query does not see has a scale of zero, whatever its weights.
template <int kQueries, class Number>
FIRSTWORD_KERNEL void mix(const SpanAttention& attention, QueryTile<Number>& tile,
                          PagePrefetch& next) {
    constexpr int n = 4 / sizeof(Number);
    const int width = attention.head.width;
    for (int first = 0; first < width; first += kTilePanels * 16) {
        int starts[kTilePanels];
        for (int i = 0; i < kTilePanels; ++i) {
            starts[i] =
                HeadPage::value_index<Number>(width, 0, smaller(first + 16 * i, width - 16));
        }
        FOR_EACH_SUM(q, kQueries, v) store(tile.mixes[q] + first + v * kLanes, Floats{});
        for (int page = tile.begin; page < tile.end;) {
            next.fetch_share();
            const int block = page / kBlockPages,
                      end = smaller(tile.end, (block + 1) * kBlockPages);
            typename Arithmetic<Number>::Mixes sums[kQueries][kTileVectors];
            FOR_EACH_SUM(q, kQueries, v) sums[q][v].start();
            do {
                const Number* numbers = attention.span->pages[page]->template numbers<Number>();
                const auto values = [&](size_t word, int v) {
                    return load<Ints>(numbers + starts[v / kPanelVectors] +
                                      (word * 16 + v % kPanelVectors * kLanes) * n);
                };
                add_products<kPageTokens / n>(sums, values, [&](size_t word, int q) {
                    return tile.weights[q] + page * kPageTokens + word * n;
                });
            } while (++page < end);
            FOR_EACH_SUM(q, kQueries, v) {
                float* at = tile.mixes[q] + first + v * kLanes;
                store(at, multiply_add(to_floats(sums[q][v].total()),
                                       splat(tile.weight_scales[q][block]), load<Floats>(at)));
            }
        }
    }
}

// Online softmax: rescales both parts to the larger maximum and adds them. Spans always merge from
// first to last, however they were split into tasks, so the rounding is always the same.
FIRSTWORD_INLINE void merge(Partial& into, const Partial& next, int width) {
    if (next.total == 0) return;
    float* const mix = into.mix;
    if (into.total == 0) {
        for (int i = 0; i < width; i += kLanes) store(mix + i, load<Floats>(next.mix + i));
        into = {next.largest, next.total, mix};
        return;
    }
    const float top = larger(into.largest, next.largest);
    const float old_share = whole_power_of_two(into.largest - top);
    const float new_share = whole_power_of_two(next.largest - top);
    into = {top, into.total * old_share + next.total * new_share, mix};
    for (int i = 0; i < width; i += kLanes) {
        store(mix + i, multiply_add(load<Floats>(mix + i), splat(old_share),
                                    load<Floats>(next.mix + i) * new_share));
    }
}

template <class Number>
void load_queries(const SpanAttention& attention, int first, int count, QueryTile<Number>& tile) {
    int begin = kSpanTokens, end = 0;
    for (int q = 0; q < count; ++q) {
        const Query& query = attention.queries[first + q];
        for (int i = 0; i < attention.head.width; i += 16) {  // a fixed size is copied inline
            std::memcpy(tile.queries[q] + i, query.numbers + i * sizeof(Number),
                        16 * sizeof(Number));
        }
        tile.sum_starts[q] = query.scale.sum_start;
        if (query.begin >= query.end) continue;
        begin = smaller(begin, query.begin);
        end = query.end > end ? query.end : end;
    }
    tile.begin = begin / kPageTokens;
    tile.end = divide_up(end, kPageTokens);
}

template <class Number>
void attend_in(const SpanAttention& attention) {
    const SpanPages& span = *attention.span;
    const int width = attention.head.width, pages = span.end - span.begin;
    QueryTile<Number> tile;
    std::memset(tile.value_scales, 0, sizeof tile.value_scales);
    for (int page = span.begin; page < span.end; ++page) {
        std::memcpy(tile.value_scales + page * kPageTokens, span.pages[page]->value_scales,
                    sizeof(HeadPage::value_scales));
    }
    const int shares_a_tile = divide_up(pages, kTilePanels) +
                              divide_up(pages, kBlockPages) * divide_up(width, kTilePanels * 16);
    PagePrefetch next(attention, shares_a_tile * divide_up(attention.count, kTileTokens));
    in_runs<kTileTokens>(0, attention.count, [&]<int kQueries>(int first) {
        Partial own[kQueries];
        load_queries(attention, first, kQueries, tile);
        score<kQueries>(attention, tile, next);
        softmax(attention.queries + first, kQueries, tile, own);
        mix<kQueries>(attention, tile, next);
        for (int q = 0; q < kQueries; ++q) merge(attention.results[first + q], own[q], width);
    });
}

void attend(const SpanAttention& attention) {
    attention.head.number_bytes == 1 ? attend_in<int8_t>(attention) : attend_in<int16_t>(attention);
}

void finish_head(HeadFormat head, Partial* parts, int count, int stride) {
    for (int i = 1; i < count; ++i) merge(*parts, parts[i * stride], head.width);
    float* const mix = parts->mix;
    rotate_head(head, mix);
    const float inverse = 1 / (parts->total * head.transform_size());
    for (int i = 0; i < head.width; i += kLanes) store(mix + i, load<Floats>(mix + i) * inverse);
}

}  // namespace
}  // namespace firstword
