// How a step's work is cut into tasks, for any number of threads. No cut changes a result.
#pragma once

#include <algorithm>

#include "formats.h"

namespace firstword {

constexpr int kTasksAThread = 8;  // so that a thread idles for at most about an eighth of a loop

// Cuts `count` into at least `parts` nearly equal runs of whole units, as far as it has units.
constexpr int run_length(int count, int parts, int unit) {
    const int units = std::max(1, divide_up(count, unit));
    return unit * divide_up(units, divide_up(units, std::max(1, units / std::max(1, parts))));
}

// A task of a matrix product is one of `row_tasks` pairs of panels, times a block of this many
// tokens. A block's inputs stay in the second-level cache while the weights stream past them.
constexpr int block_tokens(int tokens, size_t token_bytes, int row_tasks, int tile, int threads) {
    constexpr int kBlockBytes = 512 << 10;
    constexpr int kFewestTokens = 60;  // or the weights would be fetched too often
    const int fitting = round_up(std::max<int>(kFewestTokens, kBlockBytes / token_bytes), tile);
    const int for_cache = round_up(divide_up(tokens, divide_up(tokens, fitting)), tile);
    const int wanted_blocks = divide_up(kTasksAThread * threads, row_tasks);
    return std::min(for_cache, run_length(tokens, wanted_blocks, tile));
}

constexpr int kMostQueries = 96;    // of one task, which reads its keys once for all of them
constexpr int kLargestGroup = 128;  // the query heads of one KV head are never split

// A task of attention is this many tokens of a segment, with the `group` query heads of a KV head.
constexpr int attention_tokens(int tokens, int kv_heads, int group, int tile, int threads) {
    const int unit = std::max(1, std::min(tile, kMostQueries) / group);
    const int wanted_runs = divide_up(kTasksAThread * threads, kv_heads);
    return std::min(std::max(1, kMostQueries / group) / unit * unit,
                    run_length(tokens, wanted_runs, unit));
}

// If those are still too few, as in a decode, each span of keys is a task too: flash-decoding.
constexpr bool splits_spans(int tasks, int threads) {
    return threads > 1 && tasks < kTasksAThread * threads;
}

}  // namespace firstword
