#include "transformer.h"

#include <stdexcept>

#include "packing.h"

namespace firstword {
namespace {

constexpr int kLogitRowsAtOnce = 30;  // bounds the memory that scoring a long prompt takes

void require(bool condition, const char* fault) {
    if (!condition) throw std::invalid_argument(fault);
}

// Whole groups, and a cache line more, so that rows do not all fall into the same cache sets.
int padded(int width) { return round_up(width, kGroupSize) + 16; }

}  // namespace

Transformer::Transformer(Model model, std::span<std::byte> kv_pool, const Kernels& kernels,
                         ThreadPool& pool)
    : model_(std::move(model)),
      pages_(kv_pool.size() / model_.shape.page_bytes(model_.layers.size())),
      kernels_(kernels),
      pool_(pool),
      projector_(kernels, pool),
      attention_(model_, kv_pool.data(), kernels, pool) {}

Outcome Transformer::run(const Step& step) {
    check(step);
    begin(step.segments);
    Outcome outcome = {run_layers(step), {}};
    if (outcome.layers_done == std::ssize(model_.layers)) {
        outcome.samples = sample_outputs(step);
    } else if (step.residuals) {
        const size_t size = model_.shape.hidden_size;
        pool_.for_each(tokens_,
                       [&](int i) { std::copy_n(residual_[i], size, step.residuals + i * size); });
    }
    pool_.rest();
    return outcome;
}

void Transformer::check(const Step& step) const {
    const unsigned vocabulary = model_.head.rows;
    const auto check_token = [&](unsigned token) { require(token < vocabulary, "unknown token"); };
    size_t outputs = 0;
    for (const Segment& segment : step.segments) {
        require(segment.start >= 0 && segment.length() > 0, "a segment is empty");
        require(segment.outputs >= 0 && segment.outputs <= segment.length(), "too many outputs");
        require(size_t(segment.start) + segment.length() <= segment.pages.size() * kPageTokens,
                "a segment has too few pages");
        for (int page : segment.pages) require(size_t(page) < pages_, "a page is outside the pool");
        for (int token : segment.tokens) check_token(token);
        require(size_t(segment.layers_done) < model_.layers.size() &&
                    (segment.layers_done == 0 || segment.residuals),
                "a segment cannot go on from that layer");
        outputs += segment.outputs;
    }
    require(!step.segments.empty(), "a step is empty");
    require(!step.residuals || step.segments.size() == 1, "only one segment can pause");
    require(outputs == step.draws.size(), "each output needs one draw");

    for (const Draw& draw : step.draws) {
        for (const auto& adjustment : draw.adjustments) check_token(adjustment.first);
        for (int token : draw.repeated) check_token(token);
        if (draw.given >= 0) check_token(draw.given);
        require(draw.mask.empty() || draw.mask.size() * 32 >= vocabulary, "a mask is too short");
    }
}

void Transformer::begin(std::span<const Segment> segments) {
    segments_.clear();
    for (const Segment& segment : segments) segments_.push_back(&segment);
    std::stable_sort(segments_.begin(), segments_.end(), [](const Segment* a, const Segment* b) {
        return a->layers_done < b->layers_done;
    });
    std::vector<std::pair<const Segment*, int>> tokens;
    for (const Segment* segment : segments_) {
        for (int i = 0; i < segment->length(); ++i) tokens.emplace_back(segment, i);
    }
    const Shape& shape = model_.shape;
    const Layer& any = model_.layers.front();
    const int size = shape.hidden_size;
    residual_.reshape(tokens.size(), padded(size));
    query_keys_.reshape(tokens.size(), padded(any.query_key.rows));
    values_.reshape(tokens.size(), padded(any.value.rows));
    gated_.reshape(tokens.size(), padded(any.down.columns));
    pool_.for_each(tokens.size(), [&](int token) {
        const auto [segment, i] = tokens[token];
        float* row = residual_[token];
        if (segment->layers_done > 0) {
            std::copy_n(segment->residuals + size_t(i) * size, size, row);
        } else {
            unpack_row(model_.embedding, segment->tokens[i], row);
            for (int j = 0; j < size; ++j) row[j] *= shape.embedding_scale;
        }
        std::fill(row + size, row + padded(size), 0.0f);
    });
    attention_.begin_step(segments_);
}

// Returns how many layers are done.
int Transformer::run_layers(const Step& step) {
    const int first = segments_.front()->layers_done, layers = model_.layers.size();
    for (int index = first; index < layers; ++index) {
        const bool may_stop = step.interrupt && (index > first || !step.residuals);
        if (may_stop && step.interrupt->load(std::memory_order_relaxed)) return index;
        run_layer(index);
    }
    return layers;
}

void Transformer::run_layer(int index) {
    const Layer& layer = model_.layers[index];
    size_t joined = 0;
    for (tokens_ = 0; joined < segments_.size() && segments_[joined]->layers_done <= index;) {
        tokens_ += segments_[joined++]->length();
    }
    encode_normalized(layer.query_key, layer.attention_norm, 0, tokens_);
    projector_.multiply({{layer.query_key, query_keys_}, {layer.value, values_}});
    attention_.store(index, tokens_, query_keys_, values_);

    // In the last layer, a token that needs no logits is done once its KV is stored.
    const bool last = &layer == &model_.layers.back();
    if (last) keep_outputs();
    attention_.attend(index, std::span(segments_).first(joined), last);
    projector_.encode(layer.attention_output, tokens_, [&](int token, float* heads) {
        attention_.result(token, heads);
        return heads;
    });
    add_to_residual(layer.attention_output, layer.attention_output_norm);

    encode_normalized(layer.gate_up, layer.mlp_norm, 0, tokens_);
    const bool silu = model_.shape.activation == Activation::kSilu;
    projector_.multiply({{layer.gate_up, gated_, silu ? Write::kSiluGate : Write::kGeluTanhGate}});
    projector_.encode(layer.down, tokens_, [&](int token, float*) { return gated_[token]; });
    add_to_residual(layer.down, layer.mlp_output_norm);
}

void Transformer::encode_normalized(const Matrix& matrix, const float* gains, int first,
                                    int count) {
    const Shape& shape = model_.shape;
    projector_.encode(matrix, count, [&](int i, float* normalized) {
        normalize(kernels_, residual_[first + i], shape.hidden_size, gains, shape.norm_epsilon,
                  normalized);
        return normalized;
    });
}

void Transformer::add_to_residual(const Matrix& matrix, const float* gains) {
    if (!gains) return projector_.multiply({{matrix, residual_, Write::kAdd}});
    const Shape& shape = model_.shape;
    change_.reshape(tokens_, padded(shape.hidden_size));
    projector_.multiply({{matrix, change_}});
    pool_.for_each(tokens_, [&](int token) {
        float *change = change_[token], *residual = residual_[token];
        normalize(kernels_, change, shape.hidden_size, gains, shape.norm_epsilon, change);
        for (int i = 0; i < shape.hidden_size; ++i) residual[i] += change[i];
    });
}

void Transformer::keep_outputs() {
    int end = 0;
    tokens_ = 0;
    for (const Segment* segment : segments_) {
        end += segment->length();
        for (int token = end - segment->outputs; token < end; ++token, ++tokens_) {
            if (token == tokens_) continue;
            std::copy_n(residual_[token], model_.shape.hidden_size, residual_[tokens_]);
        }
    }
}

std::vector<Sample> Transformer::sample_outputs(const Step& step) {
    std::vector<int> first_draws = {0}, draw_of_row;  // draws are in the step's own order
    for (const Segment& each : step.segments)
        first_draws.push_back(first_draws.back() + each.outputs);
    for (const Segment* segment : segments_) {
        const int first = first_draws[segment - step.segments.data()];
        for (int i = 0; i < segment->outputs; ++i) draw_of_row.push_back(first + i);
    }
    const int vocabulary = model_.head.rows;
    std::vector<Sample> samples(tokens_);
    for (int first = 0; first < tokens_; first += kLogitRowsAtOnce) {
        const int count = std::min(kLogitRowsAtOnce, tokens_ - first);
        logits_.reshape(count, padded(vocabulary));
        encode_normalized(model_.head, model_.final_norm, first, count);
        projector_.multiply({{model_.head, logits_}});
        pool_.for_each(count, [&](int i) {
            const size_t draw = draw_of_row[first + i];
            if (step.logits) std::copy_n(logits_[i], vocabulary, step.logits + draw * vocabulary);
            samples[draw] = sample(kernels_, logits_[i], vocabulary, step.draws[draw]);
        });
    }
    return samples;
}

}  // namespace firstword
