#pragma once

#include <span>

#include "model.h"
#include "rows.h"
#include "thread_pool.h"

namespace firstword {

// Paged attention for the tokens of one step. It owns no keys or values: those lie in `kv_pool`,
// as [page][layer][head].
class Attention {
  public:
    Attention(const Model& model, std::byte* kv_pool, const Kernels& kernels, ThreadPool& pool)
        : model_(model), shape_(model.shape), kv_pool_(kv_pool), kernels_(kernels), pool_(pool) {}

    void begin_step(std::span<const Segment* const> segments);

    // Takes the queries, keys and values of the first `tokens`, and writes the last two to pages.
    void store(int layer, int tokens, const Rows<float>& query_keys, const Rows<float>& values);

    // Attends for every token of the segments, or only for those that need logits. They must be
    // the first of the step's.
    void attend(int layer, std::span<const Segment* const> segments, bool outputs_only);

    // The output for the index-th token that `attend` covered. Call it once for each, in parallel.
    void result(int index, float* heads);

  private:
    struct Token {
        const Segment* segment;
        int position;
    };
    // Consecutive tokens, with all the query heads of one KV head, against a range of spans.
    struct Task {
        int first_token, tokens, kv_head, first_span, end_span, first_partial;
    };
    // A token's partial results for head h are at first + h / group * kv_stride + h % group, and
    // then every `stride` after that.
    struct Result {
        int first, kv_stride, count, stride;
    };

    HeadPage* head_page(int page, int layer, int kv_head) const;
    Scale quantize(int layer, int token, HeadKind kind, const float* head,
                   std::byte* numbers) const;
    void plan(int first_token, int tokens, int window);
    SpanPages pages_of(const Task& task, int span, int layer) const;
    void run(int index, int layer);
    int first_key(int token, int window) const;

    const Model& model_;
    const Shape& shape_;
    std::byte* kv_pool_;
    const Kernels& kernels_;
    ThreadPool& pool_;

    std::vector<Token> tokens_;
    Rows<float> rope_;         // [token, rotary]: cosines, then sines
    Rows<std::byte> queries_;  // [token, head]
    Rows<Scale> query_scales_;
    std::vector<Task> tasks_;
    std::vector<Result> results_;
    std::vector<Partial> partials_;
    int partials_planned_ = 0;
    Rows<float> mixes_;
};

}  // namespace firstword
