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

std::optional<std::vector<Sample>> Transformer::run(const Step& step) {
    check(step);
    std::optional<std::vector<Sample>> samples;
    if (run_layers(step)) samples = sample_outputs(step);
    pool_.rest();
    return samples;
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
        outputs += segment.outputs;
    }
    require(outputs == step.draws.size(), "each output needs one draw");

    for (const Draw& draw : step.draws) {
        for (const auto& adjustment : draw.adjustments) check_token(adjustment.first);
        for (int token : draw.repeated) check_token(token);
        if (draw.given >= 0) check_token(draw.given);
        require(draw.mask.empty() || draw.mask.size() * 32 >= vocabulary, "a mask is too short");
    }
}

void Transformer::embed(std::span<const Segment> segments) {
    std::vector<int> tokens;
    for (const Segment& segment : segments) {
        tokens.insert(tokens.end(), segment.tokens.begin(), segment.tokens.end());
    }
    const Shape& shape = model_.shape;
    const Layer& any = model_.layers.front();
    tokens_ = tokens.size();
    residual_.reshape(tokens_, padded(shape.hidden_size));
    hidden_.reshape(tokens_, padded(shape.hidden_size));
    query_keys_.reshape(tokens_, padded(any.query_key.rows));
    values_.reshape(tokens_, padded(any.value.rows));
    attended_.reshape(tokens_, padded(any.attention_output.columns));
    gated_.reshape(tokens_, padded(any.down.columns));
    pool_.for_each(tokens_, [&](int i) {
        float* row = residual_[i];
        unpack_row(model_.embedding, tokens[i], row);
        for (int j = 0; j < shape.hidden_size; ++j) row[j] *= shape.embedding_scale;
        std::fill(row + shape.hidden_size, row + padded(shape.hidden_size), 0.0f);
    });
}

bool Transformer::run_layers(const Step& step) {
    embed(step.segments);
    attention_.begin_step(step.segments);
    for (int index = 0; index < std::ssize(model_.layers); ++index) {
        if (step.abandon && step.abandon->load(std::memory_order_relaxed)) return false;
        const Layer& layer = model_.layers[index];
        encode_normalized(layer.query_key, layer.attention_norm, 0, tokens_);
        projector_.multiply(layer.query_key, query_keys_);
        projector_.multiply(layer.value, values_);
        attention_.store(index, query_keys_, values_);

        // In the last layer, a token that needs no logits is done once its KV is stored.
        const bool last = &layer == &model_.layers.back();
        if (last) keep_outputs(step.segments);
        attention_.attend(index, last);
        projector_.prepare(layer.attention_output, tokens_);
        pool_.for_each(tokens_, [&](int token) {
            attention_.result(token, attended_[token]);
            projector_.encode(layer.attention_output, token, attended_[token]);
        });
        add_to_residual(layer.attention_output, layer.attention_output_norm);
        feed_forward(layer);
    }
    return true;
}

void Transformer::feed_forward(const Layer& layer) {
    encode_normalized(layer.gate_up, layer.mlp_norm, 0, tokens_);
    projector_.multiply_gated(layer.gate_up, model_.shape.activation, gated_);
    projector_.prepare(layer.down, tokens_);
    pool_.for_each(tokens_,
                   [&](int token) { projector_.encode(layer.down, token, gated_[token]); });
    add_to_residual(layer.down, layer.mlp_output_norm);
}

void Transformer::encode_normalized(const Matrix& matrix, const float* gains, int first,
                                    int count) {
    const Shape& shape = model_.shape;
    projector_.prepare(matrix, count);
    pool_.for_each(count, [&](int i) {
        normalize(kernels_, residual_[first + i], shape.hidden_size, gains, shape.norm_epsilon,
                  hidden_[i]);
        projector_.encode(matrix, i, hidden_[i]);
    });
}

void Transformer::add_to_residual(const Matrix& matrix, const float* gains) {
    if (!gains) return projector_.multiply_and_add(matrix, residual_);
    const Shape& shape = model_.shape;
    projector_.multiply(matrix, hidden_);
    pool_.for_each(tokens_, [&](int token) {
        float *change = hidden_[token], *residual = residual_[token];
        normalize(kernels_, change, shape.hidden_size, gains, shape.norm_epsilon, change);
        for (int i = 0; i < shape.hidden_size; ++i) residual[i] += change[i];
    });
}

void Transformer::keep_outputs(std::span<const Segment> segments) {
    int end = 0;
    tokens_ = 0;
    for (const Segment& segment : segments) {
        end += segment.length();
        for (int token = end - segment.outputs; token < end; ++token, ++tokens_) {
            if (token == tokens_) continue;
            std::copy_n(residual_[token], model_.shape.hidden_size, residual_[tokens_]);
        }
    }
}

std::vector<Sample> Transformer::sample_outputs(const Step& step) {
    const int vocabulary = model_.head.rows;
    std::vector<Sample> samples(tokens_);
    for (int first = 0; first < tokens_; first += kLogitRowsAtOnce) {
        const int count = std::min(kLogitRowsAtOnce, tokens_ - first);
        logits_.reshape(count, padded(vocabulary));
        encode_normalized(model_.head, model_.final_norm, first, count);
        projector_.multiply(model_.head, logits_);
        pool_.for_each(count, [&](int i) {
            if (step.logits) {
                std::copy_n(logits_[i], vocabulary, step.logits + size_t(first + i) * vocabulary);
            }
            samples[first + i] = sample(kernels_, logits_[i], vocabulary, step.draws[first + i]);
        });
    }
    return samples;
}

}  // namespace firstword
