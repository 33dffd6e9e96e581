#include "transformer.h"

#include <deque>
#include <numeric>
#include <stdexcept>

#include "check.h"
#include "packing.h"

namespace firstword::testing {
namespace {

constexpr int kVocabulary = 37, kPromptTokens = 275, kPages = 40;

// No size is a multiple of a panel or a group, and every optional part is there.
class OddModel {
  public:
    explicit OddModel(Format format) : format_(format) {
        const int hidden = 44, mlp = 70, head = 12;
        model.shape = {hidden, 4, 2, head, 1.5f, 1e-5f, 0.3f, Activation::kGeluTanh};
        model.rotaries = {{{1, 0.1f, 0.01f, 0.001f}, 1.1f}};
        for (int window : {40, 1 << 30}) {
            model.layers.push_back(
                {gains(hidden), matrix(6 * head, hidden), matrix(2 * head, hidden), gains(head),
                 gains(head), 0, window, matrix(hidden, 4 * head),
                 window == 40 ? gains(hidden) : nullptr, gains(hidden),
                 matrix(2 * round_up(mlp, kPanelRows), hidden), matrix(hidden, 80), nullptr});
        }
        model.final_norm = gains(hidden);
        format_ = format == Format::kQ4 ? Format::kQ8 : format;
        model.embedding = model.head = matrix(kVocabulary, hidden);
    }

    Model model;

  private:
    const float* gains(int size) { return owned_.emplace_back(size, 1.0f).data(); }

    Matrix matrix(int rows, int columns) {
        ThreadPool pool(1);
        auto& tiles = owned_.emplace_back(packed_bytes(format_, rows, columns) / sizeof(float));
        pack(format_, gaussian(random_, rows * columns, 0.15f).data(), rows, columns, tiles.data(),
             pool);
        auto& bias = owned_.emplace_back(gaussian(random_, rows, 0.1f));
        bias.resize(round_up(rows, kPanelRows));
        return {format_,
                rows,
                columns,
                reinterpret_cast<std::byte*>(tiles.data()),
                gains(round_up(columns, kGroupSize)),
                bias.data()};
    }

    Format format_;
    std::mt19937 random_{1};
    std::deque<std::vector<float>> owned_;
};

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
        CHECK(runner.transformer.run({segments, draws, nullptr, logits.data()}));
    }
    return {logits.begin() + batched * kVocabulary, logits.begin() + (batched + 1) * kVocabulary};
}

TEST(logits_are_bit_identical_for_any_chunks_threads_and_batch) {
    for (Format format : {Format::kF32, Format::kQ8, Format::kQ4}) {
        const OddModel odd(format);
        for (const Kernels* kernels : available_kernels()) {
            const auto whole = prefill(odd.model, *kernels, 1, kPromptTokens, false);
            CHECK(prefill(odd.model, *kernels, 3, 7, true) == whole);
            CHECK(prefill(odd.model, *kernels, 2, 101, false) == whole);
        }
    }
}

TEST(every_instruction_set_agrees_with_the_reference_on_a_whole_model) {
    for (const auto& [format, error] : {std::pair{Format::kF32, 2e-3f}, {Format::kQ8, 0.1f}}) {
        const OddModel odd(format);
        const auto expected = prefill(odd.model, kReferenceKernels, 1, 64, false);
        for (const Kernels* kernels : available_kernels()) {
            const auto found = prefill(odd.model, *kernels, 2, 64, false);
            for (int i = 0; i < kVocabulary; ++i) CHECK_NEAR(found[i], expected[i], error);
        }
    }
}

TEST(every_option_of_a_draw_stays_within_the_vocabulary) {
    const OddModel odd(Format::kQ8);
    Runner runner(odd.model, *available_kernels().front(), 2);
    const std::vector<Segment> segments = {{0, std::vector<int>(35, 2), {0, 1, 2}, 35}};
    std::vector<Draw> draws(35);
    for (int i = 0; i < 35; ++i) {
        draws[i] = {uint64_t(i), 5, 0.9f,         0.01f, 2 * i, {{36, 1.0f}},
                    {36},        2, {0, 0b10010}, -1,    2 * i};
    }
    const auto samples = runner.transformer.run({segments, draws});
    for (int i = 0; i < 35; ++i) {
        CHECK((*samples)[i].token == 33 || (*samples)[i].token == 36);
        CHECK(std::ssize((*samples)[i].top_logprobs) == std::min(2 * i, kVocabulary));
    }
}

TEST(a_malformed_step_is_refused_and_an_abandoned_one_gives_nothing) {
    const OddModel odd(Format::kQ8);
    Runner runner(odd.model, kReferenceKernels, 1);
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

    const std::atomic<bool> abandon{true};
    const Segment segment = {0, {1}, {0}, 0};
    CHECK(!runner.transformer.run({{&segment, 1}, {}, &abandon}));
}

}  // namespace
}  // namespace firstword::testing
