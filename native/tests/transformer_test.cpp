#include "transformer.h"

#include <numeric>
#include <stdexcept>

#include "check.h"
#include "self_check.h"

namespace firstword::testing {
namespace {

constexpr int kVocabulary = ToyModel::kVocabulary, kPromptTokens = 275, kPages = 40;

struct Runner {
    Runner(const Model& model, const Kernels& kernels, int threads)
        : kv(kPages * model.shape.page_bytes(model.layers.size())),
          pool(threads),
          transformer(model, kv, kernels, pool) {}

    std::vector<std::byte> kv;
    ThreadPool pool;
    Transformer transformer;
};

// The logits after a fixed prompt, prefilled in chunks, perhaps batched with another sequence.
std::vector<float> prefill(const Model& model, const Kernels& kernels, int threads, int chunk,
                           bool batched) {
    Runner runner(model, kernels, threads);
    std::vector<int> pages(kPages / 2);
    std::iota(pages.rbegin(), pages.rend(), 1);
    std::vector<float> logits(2 * kVocabulary);
    for (int start = 0; start < kPromptTokens; start += chunk) {
        const int end = std::min(kPromptTokens, start + chunk);
        std::vector<Segment> segments;
        if (batched) segments.push_back({0, {3, 1, 4}, {0}, 1});
        segments.push_back({start, {}, pages, end == kPromptTokens});
        for (int i = start; i < end; ++i) segments.back().tokens.push_back(i * i % kVocabulary);
        const std::vector<Draw> draws(batched + segments.back().outputs);
        runner.transformer.run({segments, draws, nullptr, logits.data()});
    }
    return {logits.begin() + batched * kVocabulary, logits.begin() + (batched + 1) * kVocabulary};
}

TEST(logits_are_bit_identical_for_any_chunks_threads_and_batch) {
    for_each_kernels_and_format([](const Kernels& kernels, Format format) {
        const ToyModel toy(format, format == Format::kF32 ? 16 : 8);
        const auto whole = prefill(toy.model, kernels, 1, kPromptTokens, false);
        CHECK(prefill(toy.model, kernels, 3, 7, true) == whole);
        CHECK(prefill(toy.model, kernels, 2, 101, false) == whole);
    });
}

TEST(a_paused_step_goes_on_in_pieces_beside_others_to_the_same_logits) {
    for (const Kernels* kernels : available_kernels()) {
        const ToyModel toy(kernels->q8_format, 8);
        const int size = toy.model.shape.hidden_size, cut = 100;
        Runner runner(toy.model, *kernels, 2);
        Segment whole = {0, {}, std::vector<int>(kPages / 2), 1};
        std::iota(whole.pages.begin(), whole.pages.end(), 1);
        for (int i = 0; i < kPromptTokens; ++i) whole.tokens.push_back(i * i % kVocabulary);
        std::vector<float> residuals(kPromptTokens * size), logits(2 * kVocabulary);
        const std::atomic<bool> interrupt{true};
        const std::vector<Draw> draws(2);
        const Outcome paused = runner.transformer.run(
            {{&whole, 1}, std::span(draws).first(1), &interrupt, nullptr, residuals.data()});
        CHECK(paused.layers_done == 1 && paused.samples.empty());

        const auto piece = [&](int start, int end) {
            const std::vector<int> tokens(whole.tokens.begin() + start, whole.tokens.begin() + end);
            return Segment{
                start, tokens, whole.pages, end == kPromptTokens, 1, &residuals[start * size]};
        };
        const Segment first = piece(0, cut), rest[] = {piece(cut, kPromptTokens), {0, {3}, {0}, 1}};
        runner.transformer.run({{&first, 1}, {}});
        runner.transformer.run({rest, draws, nullptr, logits.data()});
        logits.resize(kVocabulary);
        CHECK(logits == prefill(toy.model, *kernels, 1, kPromptTokens, false));
    }
}

TEST(every_instruction_set_agrees_with_the_reference_on_a_whole_model) {
    for_each_kernels_and_format([](const Kernels& kernels, Format format) {
        const bool floats = format == Format::kF32;
        const ToyModel toy(format, floats ? 16 : 8);
        const auto expected = prefill(toy.model, kReferenceKernels, 1, 64, false);
        const auto found = prefill(toy.model, kernels, 2, 64, false);
        for (int i = 0; i < kVocabulary; ++i)
            CHECK_NEAR(found[i], expected[i], floats ? 2e-3f : 0.2f);
    });
}

// Damaged weights can give such numbers. `make sanitize` also checks that no integer overflows.
TEST(activations_that_are_not_finite_leave_the_rest_of_the_batch_alone) {
    for_each_kernels_and_format([](const Kernels& kernels, Format format) {
        const ToyModel toy(format, format == Format::kF32 ? 16 : 8);
        const Segment sound = {0, {3, 1, 4}, {0}, 1};
        const std::vector<Draw> draws(2);
        std::vector<float> alone(kVocabulary), logits(2 * kVocabulary);
        Runner runner(toy.model, kernels, 2);
        runner.transformer.run({{&sound, 1}, std::span(draws).first(1), nullptr, alone.data()});
        for (float value : {NAN, -NAN, INFINITY, -INFINITY}) {
            std::vector<float> residuals(2 * toy.model.shape.hidden_size, value);
            const Segment segments[] = {sound, {0, {2, 7}, {1}, 1, 1, residuals.data()}};
            const Outcome outcome =
                runner.transformer.run({segments, draws, nullptr, logits.data()});
            CHECK(std::equal(alone.begin(), alone.end(), logits.begin()));
            CHECK(outcome.samples[1].token >= 0 && outcome.samples[1].token < kVocabulary);
        }
    });
}

TEST(the_self_check_passes_sound_kernels_and_fails_faulty_ones) {
    for (const Kernels* kernels : available_kernels()) CHECK(passes_self_check(*kernels));
    Kernels faulty = kReferenceKernels;
    faulty.multiply = [](const Product& product) {
        Product short_one = product;
        short_one.tokens -= product.tokens > 12;
        kReferenceKernels.multiply(short_one);
    };
    CHECK(!passes_self_check(faulty));
    faulty = kReferenceKernels;
    faulty.finish_head = [](HeadFormat, Partial*, int, int) {};
    CHECK(!passes_self_check(faulty));
    faulty = kReferenceKernels;
    faulty.sum_squares = [](const float*, int) { return NAN; };
    CHECK(!passes_self_check(faulty));
}

TEST(every_option_of_a_draw_stays_within_the_vocabulary) {
    const ToyModel toy(Format::kQ8, 8);
    Runner runner(toy.model, *available_kernels().front(), 2);
    const std::vector<Segment> segments = {{0, std::vector<int>(35, 2), {0, 1, 2}, 35}};
    std::vector<Draw> draws(35);
    for (int i = 0; i < 35; ++i) {
        draws[i] = {uint64_t(i), 5, 0.9f,         0.01f, 2 * i, {{36, 1.0f}},
                    {36},        2, {0, 0b10010}, -1,    2 * i};
    }
    const auto samples = runner.transformer.run({segments, draws}).samples;
    for (int i = 0; i < 35; ++i) {
        CHECK(samples[i].token == 33 || samples[i].token == 36);
        CHECK(std::ssize(samples[i].top_logprobs) == std::min(2 * i, kVocabulary));
    }
}

TEST(a_malformed_step_is_refused_and_an_abandoned_one_gives_nothing) {
    const ToyModel toy(Format::kQ8, 8);
    Runner runner(toy.model, kReferenceKernels, 1);
    const auto refused = [&](Segment segment) {
        try {
            runner.transformer.run({{&segment, 1}, {}});
            return false;
        } catch (const std::invalid_argument&) {
            return true;
        }
    };
    CHECK(!refused({15, {1}, {0}, 0}));
    CHECK(refused({16, {1}, {0}, 0}));
    CHECK(refused({0, {1}, {kPages}, 0}));
    CHECK(refused({0, {1}, {-1}, 0}));
    CHECK(refused({0, {kVocabulary}, {0}, 0}));
    CHECK(refused({0, {1}, {0}, 1}));
    CHECK(refused({0, {1}, {0}, 0, 1, nullptr}));

    const std::atomic<bool> abandon{true};
    const Segment segment = {0, {1}, {0}, 0};
    CHECK(runner.transformer.run({{&segment, 1}, {}, &abandon}).layers_done == 0);
}

}  // namespace
}  // namespace firstword::testing
