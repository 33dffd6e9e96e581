#include "attention.h"

#include <numbers>

namespace firstword {
namespace {

// A segment this short (a decode) cannot keep every thread busy, so each span of its keys becomes a
// task of its own, as in flash-decoding.
constexpr int kLongestSplitSegment = 8;

// Online softmax: rescales both parts to the larger maximum and adds them. Spans always merge from
// first to last, however they were split into tasks, so the rounding is always the same.
void merge(Partial& into, const Partial& next, int width) {
    if (next.total == 0) return;
    if (into.total == 0) {
        std::copy_n(next.mix, width, into.mix);
        into = {next.largest, next.total, into.mix};
        return;
    }
    const float shrink = std::exp2(std::max(-100.0f, -std::abs(into.largest - next.largest)));
    const bool rises = next.largest > into.largest;
    const float old_share = rises ? shrink : 1, new_share = rises ? 1 : shrink;
    for (int i = 0; i < width; ++i) into.mix[i] = into.mix[i] * old_share + next.mix[i] * new_share;
    into.total = into.total * old_share + next.total * new_share;
    into.largest = std::max(into.largest, next.largest);
}

void apply_rope(float* __restrict low, float* __restrict high, const float* cosines,
                const float* sines, int pairs) {
    for (int i = 0; i < pairs; ++i) {
        const float a = low[i], b = high[i];
        low[i] = a * cosines[i] - b * sines[i];
        high[i] = b * cosines[i] + a * sines[i];
    }
}

}  // namespace

HeadPage* Attention::head_page(int page, int layer, int kv_head) const {
    const size_t index = (page * model_.layers.size() + layer) * shape_.kv_heads + kv_head;
    return reinterpret_cast<HeadPage*>(kv_pool_ + index * HeadPage::bytes(shape_.head_width()));
}

int Attention::first_key(int token, int window) const {
    return std::max(0, tokens_[token].position + 1 - window);
}

void Attention::begin_step(std::span<const Segment> segments) {
    segments_ = segments;
    tokens_.clear();
    for (const Segment& segment : segments) {
        for (int i = 0; i < segment.length(); ++i) tokens_.push_back({&segment, segment.start + i});
    }
    queries_.reshape(tokens_.size() * shape_.heads, shape_.head_width());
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

// Applies the layer's QK norm, if any, and RoPE to a query or key head, then quantizes it to int16.
float Attention::quantize_head(int layer, int token, const float* head, const float* norm,
                               int16_t* shorts) const {
    alignas(64) float values[kLargestHead];
    std::fill(std::copy_n(head, shape_.head_size, values), values + shape_.head_width(), 0.0f);
    if (norm) normalize(kernels_, values, shape_.head_size, norm, shape_.norm_epsilon, values);

    const int rotary = model_.layers[layer].rotary;
    const int pairs = model_.rotaries[rotary].frequencies.size();
    const float* cosines = rope_[token * model_.rotaries.size() + rotary];
    apply_rope(values, values + pairs, cosines, cosines + pairs, pairs);
    return kernels_.quantize_int16(values, shape_.head_width(), kKeyLength, shorts);
}

void Attention::store(int layer, const Rows<float>& query_keys, const Rows<float>& values) {
    const Layer& weights = model_.layers[layer];
    const int size = shape_.head_size, width = shape_.head_width();
    const float score_scale = shape_.attention_scale * std::numbers::log2e_v<float>;
    pool_.for_each(tokens_.size(), [&](int token) {
        for (int head = 0; head < shape_.heads; ++head) {
            query_scales_[token][head] =
                score_scale * quantize_head(layer, token, query_keys[token] + head * size,
                                            weights.query_norm,
                                            queries_[token * shape_.heads + head]);
        }
        const auto [segment, position] = tokens_[token];
        const int slot = position % kPageTokens;
        for (int head = 0; head < shape_.kv_heads; ++head) {
            HeadPage& page = *head_page(segment->pages[position / kPageTokens], layer, head);
            alignas(64) int16_t key[kLargestHead], value[kLargestHead];
            alignas(64) float padded[kLargestHead];
            page.key_scales[slot] =
                quantize_head(layer, token, query_keys[token] + (shape_.heads + head) * size,
                              weights.key_norm, key);
            std::fill(std::copy_n(values[token] + head * size, size, padded), padded + width, 0.0f);
            page.value_scales[slot] = kernels_.quantize_int16(padded, width, kValueLength, value);
            for (int base = 0; base < width; base += 16) {
                int16_t* keys = page.shorts() + HeadPage::key_index(slot, base);
                int16_t* mixed = page.shorts() + HeadPage::value_index(width, slot, base);
                for (int i = 0; i < 16; ++i) {
                    keys[HeadPage::key_index(0, i)] = key[base + i];
                    mixed[2 * i] = value[base + i];
                }
            }
        }
    });
}

void Attention::plan(int first_token, int tokens, int window, bool split) {
    const int group = shape_.heads / shape_.kv_heads, queries = tokens * group;
    const int first_span = first_key(first_token, window) / kSpanTokens;
    const int end_span = tokens_[first_token + tokens - 1].position / kSpanTokens + 1;
    const int parts = split ? end_span - first_span : 1;
    for (int i = 0; i < tokens; ++i) {
        results_.push_back({partials_planned_ + i * group, parts * queries, parts, queries});
    }
    for (int head = 0; head < shape_.kv_heads; ++head) {
        for (int span = first_span; span < first_span + parts; ++span) {
            tasks_.push_back(
                {first_token, tokens, head, span, split ? span + 1 : end_span, partials_planned_});
            partials_planned_ += queries;
        }
    }
}

void Attention::attend(int layer, bool outputs_only) {
    tasks_.clear();
    results_.clear();
    partials_planned_ = 0;
    const int tokens_per_task = kMostQueries / (shape_.heads / shape_.kv_heads);
    int end = 0;
    for (const Segment& segment : segments_) {
        end += segment.length();
        const int count = outputs_only ? segment.outputs : segment.length();
        for (int first = end - count; first < end; first += tokens_per_task) {
            plan(first, std::min(tokens_per_task, end - first), model_.layers[layer].window,
                 count <= kLongestSplitSegment);
        }
    }
    partials_.resize(partials_planned_);
    mixes_.reshape(partials_planned_, shape_.head_width());
    pool_.for_each(tasks_.size(), [&](int task) { run(tasks_[task], layer); });
}

void Attention::run(const Task& task, int layer) {
    const int group = shape_.heads / shape_.kv_heads, count = task.tokens * group;
    const int width = shape_.head_width(), window = model_.layers[layer].window;
    const std::vector<int>& page_table = tokens_[task.first_token].segment->pages;

    alignas(64) float mixes[kMostQueries * kLargestHead];
    Partial latest[kMostQueries];
    Partial* merged = &partials_[task.first_partial];
    for (int i = 0; i < count; ++i) {
        latest[i].mix = mixes + i * width;
        merged[i].mix = mixes_[task.first_partial + i];
    }

    for (int span = task.first_span; span < task.end_span; ++span) {
        const HeadPage* pages[kSpanPages] = {};
        const int page_count = std::min<int>(kSpanPages, page_table.size() - span * kSpanPages);
        for (int i = 0; i < page_count; ++i) {
            pages[i] = head_page(page_table[span * kSpanPages + i], layer, task.kv_head);
        }
        const auto in_span = [&](int key) {
            return std::clamp(key - span * kSpanTokens, 0, kSpanTokens);
        };
        Query queries[kMostQueries], *query = queries;
        for (int token = task.first_token; token < task.first_token + task.tokens; ++token) {
            for (int head = task.kv_head * group; head < (task.kv_head + 1) * group; ++head) {
                *query++ = {queries_[token * shape_.heads + head], query_scales_[token][head],
                            in_span(first_key(token, window)),
                            in_span(tokens_[token].position + 1)};
            }
        }
        const bool first = span == task.first_span;
        kernels_.attend({pages, width, queries, count, first ? merged : latest});
        for (int i = 0; !first && i < count; ++i) merge(merged[i], latest[i], width);
    }
}

void Attention::result(int index, float* heads) const {
    const Result& result = results_[index];
    const int group = shape_.heads / shape_.kv_heads;
    for (int head = 0; head < shape_.heads; ++head) {
        const Partial* parts =
            &partials_[result.first + head / group * result.kv_stride + head % group];
        Partial whole = parts[0];
        for (int i = 1; i < result.count; ++i) {
            merge(whole, parts[i * result.stride], shape_.head_size);
        }
        const float inverse = 1 / whole.total;
        float* output = heads + head * shape_.head_size;
        for (int i = 0; i < shape_.head_size; ++i) output[i] = whole.mix[i] * inverse;
    }
}

}  // namespace firstword
