#include "self_check.h"

#include <numeric>

#include "packing.h"
#include "transformer.h"

namespace firstword {
namespace {

// A prefill that fills every tile and leaves a remainder, and then a decode.
constexpr int kPrefillTokens = 37, kPages = divide_up(kPrefillTokens + 1, kPageTokens);

std::vector<float> toy_logits(const Model& model, const Kernels& kernels) {
    std::vector<std::byte> kv(kPages * model.shape.page_bytes(model.layers.size()));
    ThreadPool pool(1);
    Transformer transformer(model, kv, kernels, pool);
    std::vector<int> tokens(kPrefillTokens), pages(kPages);
    std::iota(tokens.begin(), tokens.end(), 0);
    std::iota(pages.begin(), pages.end(), 0);
    std::vector<float> logits((kPrefillTokens + 1) * ToyModel::kVocabulary);
    for (const Segment& segment :
         {Segment{0, tokens, pages, kPrefillTokens}, Segment{kPrefillTokens, {1}, pages, 1}}) {
        const std::vector<Draw> draws(segment.outputs);
        transformer.run(
            {{&segment, 1}, draws, nullptr, &logits[segment.start * ToyModel::kVocabulary]});
    }
    return logits;
}

// Rounding moves a token's logits by up to 5% of their length, and a fault by about all of it.
bool agree(const std::vector<float>& found, const std::vector<float>& expected) {
    constexpr float kTolerance = 0.15f;
    for (size_t first = 0; first < found.size(); first += ToyModel::kVocabulary) {
        float errors = 0, squares = 0;
        for (size_t i = first; i < first + ToyModel::kVocabulary; ++i) {
            errors += (found[i] - expected[i]) * (found[i] - expected[i]);
            squares += expected[i] * expected[i];
        }
        if (!(errors <= kTolerance * kTolerance * squares)) return false;
    }
    return true;
}

}  // namespace

ToyModel::ToyModel(Format format, int kv_bits) {
    const int hidden = 72, mlp = 80, head = 12;
    const auto gains = [&](int size) { return noise(size, size, 1, 0.2f); };
    model.shape = {hidden, 4, 2, head, 1.5f, 1e-5f, 0.3f, Activation::kGeluTanh, kv_bits};
    model.rotaries = {{{1, 0.1f, 0.01f, 0.001f}, 1.1f}};
    for (int window : {20, 1 << 30}) {
        Layer& layer = model.layers.emplace_back(
            Layer{gains(hidden), matrix(format, 6 * head, hidden), matrix(format, 2 * head, hidden),
                  gains(head), gains(head), 0, window, matrix(format, hidden, 4 * head),
                  window == 20 ? gains(hidden) : nullptr, gains(hidden),
                  matrix(format, 2 * mlp, hidden), matrix(format, hidden, mlp), nullptr});
        layer.value.balance = layer.query_key.balance;
    }
    model.final_norm = gains(hidden);
    model.embedding = model.head =
        matrix(format == Format::kQ4 ? Format::kQ8 : format, kVocabulary, hidden);
}

float* ToyModel::noise(size_t count, size_t padded_count, float mean, float spread) {
    std::vector<float>& values = owned_.emplace_back(padded_count);
    for (size_t i = 0; i < count; ++i) values[i] = mean + spread * (random_() % 2001 / 1000.0f - 1);
    return values.data();
}

Matrix ToyModel::matrix(Format format, int rows, int columns) {
    ThreadPool pool(1);
    float* tiles = noise(0, packed_bytes(format, rows, columns) / sizeof(float), 0, 0);
    pack(format, noise(rows * columns, rows * columns, 0, 0.2f), rows, columns, tiles, pool);
    const int inputs = round_up(columns, kGroupSize);
    return {format,
            rows,
            columns,
            reinterpret_cast<std::byte*>(tiles),
            noise(inputs, inputs, 1, 0.2f),
            noise(rows, round_up(rows, kPanelRows), 0, 0.1f)};
}

bool passes_self_check(const Kernels& kernels) {
    for (const auto& [format, kv_bits] :
         {std::pair{kernels.q8_format, 8}, {Format::kQ4, 8}, {Format::kF32, 16}}) {
        const ToyModel toy(format, kv_bits);
        if (!agree(toy_logits(toy.model, kernels), toy_logits(toy.model, kReferenceKernels))) {
            return false;
        }
    }
    return true;
}

}  // namespace firstword
