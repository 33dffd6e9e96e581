#include "attention.h"

#include <numbers>

#include "division.h"

namespace firstword {
namespace {

void apply_rope(float* __restrict low, float* __restrict high, const float* cosines,
                const float* sines, int pairs) {
    for (int i = 0; i < pairs; ++i) {
        const float a = low[i], b = high[i];
        low[i] = a * cosines[i] - b * sines[i];
        high[i] = b * cosines[i] + a * sines[i];
    }
}

void prefetch(const float* values, int count) {
    for (int i = 0; i < count; i += 16) __builtin_prefetch(values + i);
}

}  // namespace

HeadPage* Attention::head_page(int page, int layer, int kv_head) const {
    const size_t index = (page * model_.layers.size() + layer) * shape_.kv_heads + kv_head;
    return reinterpret_cast<HeadPage*>(kv_pool_ + index * HeadPage::bytes(shape_.head()));
}

int Attention::first_key(int token, int window) const {
    return std::max(0, tokens_[token].position + 1 - window);
}

void Attention::begin_step(std::span<const Segment* const> segments) {
    tokens_.clear();
    for (const Segment* segment : segments) {
        for (int i = 0; i < segment->length(); ++i)
            tokens_.push_back({segment, segment->start + i});
    }
    queries_.reshape(tokens_.size() * shape_.heads, shape_.head().bytes());
    query_scales_.reshape(tokens_.size(), shape_.heads);

    const size_t rotaries = model_.rotaries.size();
    rope_.reshape(tokens_.size() * rotaries, shape_.head_size);
    pool_.for_each(tokens_.size() * rotaries, [&](int row) {
        const Rotary& rotary = model_.rotaries[row % rotaries];
        const size_t pairs = rotary.frequencies.size();
        for (size_t i = 0; i < pairs; ++i) {
            const float angle = tokens_[row / rotaries].position * rotary.frequencies[i];
            rope_[row][i] = std::cos(angle) * rotary.magnitude;
            rope_[row][pairs + i] = std::sin(angle) * rotary.magnitude;
        }
    });
}

// A query or a key first gets the layer's QK norm, if any, and RoPE.
Scale Attention::quantize(int layer, int token, HeadKind kind, const float* head,
                          std::byte* numbers) const {
    alignas(64) float values[kLargestHead];
    std::fill(std::copy_n(head, shape_.head_size, values), values + shape_.head().width, 0.0f);
    if (kind != HeadKind::kValue) {
        const Layer& weights = model_.layers[layer];
        if (const float* norm = kind == HeadKind::kKey ? weights.key_norm : weights.query_norm) {
            normalize(kernels_, values, shape_.head_size, norm, shape_.norm_epsilon, values);
        }
        const int pairs = model_.rotaries[weights.rotary].frequencies.size();
        const float* cosines = rope_[token * model_.rotaries.size() + weights.rotary];
        apply_rope(values, values + pairs, cosines, cosines + pairs, pairs);
    }
    return kernels_.quantize_head(shape_.head(), kind, values, numbers);
}

void Attention::store(int layer, int tokens, const Rows<float>& query_keys,
                      const Rows<float>& values) {
    const HeadFormat format = shape_.head();
    const int size = shape_.head_size, group = shape_.group();
    const float score_scale =
        shape_.attention_scale * std::numbers::log2e_v<float> / format.transform_size();
    const auto store_head = [&](int token, int kv_head) {
        for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
            Scale& scale = query_scales_[token][head];
            scale = quantize(layer, token, HeadKind::kQuery, query_keys[token] + head * size,
                             queries_[token * shape_.heads + head]);
            scale.scale *= score_scale;
        }
        const auto [segment, position] = tokens_[token];
        const int slot = position % kPageTokens;
        HeadPage& page = *head_page(segment->pages[position / kPageTokens], layer, kv_head);
        alignas(64) int16_t key[kLargestHead], value[kLargestHead];
        const auto rounded = [&](HeadKind kind, const float* head, int16_t* numbers) {
            return quantize(layer, token, kind, head, reinterpret_cast<std::byte*>(numbers)).scale;
        };
        page.key_scales[slot] =
            rounded(HeadKind::kKey, query_keys[token] + (shape_.heads + kv_head) * size, key);
        page.value_scales[slot] = rounded(HeadKind::kValue, values[token] + kv_head * size, value);
        if (format.number_bytes == 2) return page.write(slot, format.width, key, value);
        page.write(slot, format.width, reinterpret_cast<int8_t*>(key),
                   reinterpret_cast<int8_t*>(value));
    };
    // The tokens of a page share its cache lines, so a task takes a page's worth of them.
    pool_.for_each(divide_up(tokens, kPageTokens) * shape_.kv_heads, [&](int task) {
        const int first = task / shape_.kv_heads * kPageTokens, kv_head = task % shape_.kv_heads;
        for (int token = first; token < std::min(tokens, first + kPageTokens); ++token) {
            const int next = std::min(token + 1, tokens - 1);  // too far off for the hardware
            prefetch(query_keys[next] + kv_head * group * size, group * size);
            prefetch(query_keys[next] + (shape_.heads + kv_head) * size, size);
            prefetch(values[next] + kv_head * size, size);
            store_head(token, kv_head);
        }
    });
}

// Tasks go head by head, so that a thread keeps reading the same keys.
void Attention::plan(int first_token, int tokens, int window) {
    const int group = shape_.group(), end = first_token + tokens, threads = pool_.size();
    const int run = attention_tokens(tokens, shape_.kv_heads, group, kernels_.tile_tokens, threads);
    const bool split = splits_spans(divide_up(tokens, run) * shape_.kv_heads, threads);
    const size_t first_task = tasks_.size(), first_result = results_.size();
    int partials = 0;  // of one KV head
    for (int first = first_token; first < end; first += run) {
        const int count = std::min(run, end - first);
        const int first_span = first_key(first, window) / kSpanTokens;
        const int end_span = tokens_[first + count - 1].position / kSpanTokens + 1;
        const int parts = split ? end_span - first_span : 1;
        for (int i = 0; i < count; ++i) {
            results_.push_back({partials_planned_ + partials + i * group, 0, parts, count * group});
        }
        for (int span = first_span; span < first_span + parts; ++span, partials += count * group) {
            tasks_.push_back(
                {first, count, 0, span, split ? span + 1 : end_span, partials_planned_ + partials});
        }
    }
    for (Result& result : std::span(results_).subspan(first_result)) result.kv_stride = partials;
    for (size_t i = first_task, own = tasks_.size() - i;
         i < first_task + own * (shape_.kv_heads - 1); ++i) {
        Task& task = tasks_.emplace_back(Task(tasks_[i]));
        ++task.kv_head;
        task.first_partial += partials;
    }
    partials_planned_ += partials * shape_.kv_heads;
}

void Attention::attend(int layer, std::span<const Segment* const> segments, bool outputs_only) {
    tasks_.clear();
    results_.clear();
    partials_planned_ = 0;
    int end = 0;
    for (const Segment* segment : segments) {
        end += segment->length();
        const int count = outputs_only ? segment->outputs : segment->length();
        if (count > 0) plan(end - count, count, model_.layers[layer].window);
    }
    partials_.resize(std::max<size_t>(partials_.size(), partials_planned_));
    mixes_.reshape(partials_planned_, shape_.head().width);
    pool_.for_each(tasks_.size(), [&](int task) { run(task, layer); });
}

SpanPages Attention::pages_of(const Task& task, int span, int layer) const {
    const Token& last = tokens_[task.first_token + task.tokens - 1];
    const int first = span * kSpanPages, window = model_.layers[layer].window;
    SpanPages found;
    found.begin = std::max(0, first_key(task.first_token, window) / kPageTokens - first);
    found.end = std::min(kSpanPages, last.position / kPageTokens + 1 - first);
    for (int i = found.begin; i < found.end; ++i) {
        found.pages[i] = head_page(last.segment->pages[first + i], layer, task.kv_head);
    }
    return found;
}

void Attention::run(int index, int layer) {
    const Task& task = tasks_[index];
    const int group = shape_.group(), count = task.tokens * group;
    const int window = model_.layers[layer].window;
    Partial* results = &partials_[task.first_partial];
    Query queries[kMostQueries];
    for (int i = 0; i < count; ++i) {
        const int token = task.first_token + i / group, head = task.kv_head * group + i % group;
        queries[i] = {queries_[token * shape_.heads + head], query_scales_[token][head], 0, 0};
        results[i] = {0, 0, mixes_[task.first_partial + i]};
    }
    SpanPages next = pages_of(task, task.first_span, layer);
    for (int span = task.first_span; span < task.end_span; ++span) {
        const auto in_span = [&](int key) {
            return std::clamp(key - span * kSpanTokens, 0, kSpanTokens);
        };
        for (int token = task.first_token, i = 0; i < count; ++token) {
            const int begin = in_span(first_key(token, window));
            const int end = in_span(tokens_[token].position + 1);
            for (int head = 0; head < group; ++head, ++i) {
                queries[i].begin = begin;
                queries[i].end = end;
            }
        }
        const SpanPages own = next;
        if (span + 1 < task.end_span) {
            next = pages_of(task, span + 1, layer);
        } else if (index + 1 < std::ssize(tasks_)) {  // it is likely to be this thread's next
            next = pages_of(tasks_[index + 1], tasks_[index + 1].first_span, layer);
        }
        kernels_.attend({shape_.head(), &own, &next, queries, count, results});
    }
}

void Attention::result(int index, float* heads) {
    const Result& result = results_[index];
    const int group = shape_.group();
    for (int head = 0; head < shape_.heads; ++head) {
        Partial* parts = &partials_[result.first + head / group * result.kv_stride + head % group];
        kernels_.finish_head(shape_.head(), parts, result.count, result.stride);
        std::copy_n(parts->mix, shape_.head_size, heads + head * shape_.head_size);
    }
}

}  // namespace firstword
