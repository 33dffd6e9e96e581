// Counts tasks and their balance for many more threads than a test machine has. Nothing is timed.
#include "division.h"

#include <numeric>

#include "check.h"

namespace firstword::testing {
namespace {

struct Sizes {
    int hidden, mlp, heads, kv_heads;
};
// SmolLM2's 135M, 360M and 1.7B, and Llama 3's 8B.
constexpr Sizes kModels[] = {
    {576, 1536, 9, 3}, {960, 2560, 15, 5}, {2048, 8192, 32, 32}, {4096, 14336, 32, 8}};

// The share of their time that threads work, if each takes the next task whenever it is free.
double busy_share(const std::vector<long>& tasks, int threads) {
    std::vector<long> ends(threads);
    for (long work : tasks) *std::min_element(ends.begin(), ends.end()) += work;
    const double total = std::accumulate(tasks.begin(), tasks.end(), 0.0);
    return total / threads / *std::max_element(ends.begin(), ends.end());
}

double product_share(int rows, int columns, int tokens, int tile, int threads) {
    const int row_tasks = divide_up(rows, kProductRows);
    const int block = block_tokens(tokens, columns, row_tasks, tile, threads);
    std::vector<long> tasks;
    for (int first = 0; first < tokens; first += block) {
        tasks.insert(tasks.end(), row_tasks, std::min(block, tokens - first));
    }
    return busy_share(tasks, threads);
}

double attention_share(const Sizes& model, int start, int tokens, int tile, int threads) {
    const int run =
        attention_tokens(tokens, model.kv_heads, model.heads / model.kv_heads, tile, threads);
    const bool split = splits_spans(divide_up(tokens, run) * model.kv_heads, threads);
    std::vector<long> tasks;
    for (int head = 0; head < model.kv_heads; ++head) {
        for (int first = 0; first < tokens; first += run) {
            const int count = std::min(run, tokens - first), keys = start + first + count;
            for (int key = 0; key < keys; key += split ? kSpanTokens : keys) {
                tasks.push_back(count * (split ? std::min(kSpanTokens, keys - key) : keys));
            }
        }
    }
    return busy_share(tasks, threads);
}

void for_each_case(const auto& body) {
    for (const Sizes& model : kModels) {
        for (int threads : {2, 8, 12, 16, 24, 32, 48, 64}) {
            for (int tile : {5, 6, 12, 32}) body(model, tile, threads);
        }
    }
}

TEST(a_long_step_keeps_up_to_64_threads_busy) {
    for_each_case([](const Sizes& model, int tile, int threads) {
        CHECK_NEAR(product_share(model.hidden, model.hidden, 512, tile, threads), 1, 0.15);
        CHECK_NEAR(product_share(2 * model.mlp, model.hidden, 512, tile, threads), 1, 0.15);
        CHECK_NEAR(product_share(model.hidden, model.mlp, 512, tile, threads), 1, 0.15);
        CHECK_NEAR(attention_share(model, 0, 512, tile, threads), 1, 0.25);
        CHECK_NEAR(attention_share(model, 4000, 512, tile, threads), 1, 0.15);
    });
}

// A decode has a task for each 32 rows and no more, so a narrow model cannot use many threads.
TEST(short_steps_and_decodes_keep_busy_as_many_threads_as_the_model_is_wide) {
    for_each_case([](const Sizes& model, int tile, int threads) {
        if (threads > model.hidden / 64) return;
        for (int tokens : {1, 40}) {
            CHECK_NEAR(product_share(model.hidden, model.mlp, tokens, tile, threads), 1, 0.25);
            CHECK_NEAR(attention_share(model, 4000, tokens, tile, threads), 1, 0.25);
        }
    });
}

TEST(no_task_has_too_many_queries_or_no_tokens) {
    for (int group = 1; group <= kLargestGroup; ++group) {
        for (int tokens : {1, 7, 40, 512, 65536}) {
            for (int tile : {1, 5, 12, 32}) {
                const int run = attention_tokens(tokens, 2, group, tile, 2);
                CHECK(run >= 1 && run * group <= std::max(group, kMostQueries));
                CHECK(block_tokens(tokens, 64 * group, group, tile, 1024) >= 1);
            }
        }
    }
}

}  // namespace
}  // namespace firstword::testing
