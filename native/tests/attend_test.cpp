#include "check.h"
#include "kernels.h"

namespace firstword::testing {
namespace {

// With `aligned`, every vector points the same way along one axis: sums are then at their largest.
void check_span(int width, float score_scale, bool aligned) {
    std::mt19937 random(width);
    const auto shorts_of = [&](float length, int16_t* shorts) {
        auto values = gaussian(random, width, aligned ? 0 : 1);
        if (aligned) values[1] = -1;
        return kReferenceKernels.quantize_int16(values.data(), width, length, shorts);
    };
    std::vector<float> memory(kSpanPages * HeadPage::bytes(width) / sizeof(float));
    const HeadPage* pages[kSpanPages];
    for (int p = 0; p < kSpanPages; ++p) {
        auto* page = reinterpret_cast<HeadPage*>(&memory[memory.size() / kSpanPages * p]);
        pages[p] = page;
        for (int token = 0; token < kPageTokens; ++token) {
            int16_t key[kLargestHead], value[kLargestHead];
            page->key_scales[token] = shorts_of(kKeyLength, key);
            page->value_scales[token] = shorts_of(kValueLength, value);
            for (int i = 0; i < width; ++i) {
                page->shorts()[HeadPage::key_index(token, i)] = key[i];
                page->shorts()[HeadPage::value_index(width, token, i)] = value[i];
            }
        }
    }

    constexpr int kCount = 19;
    int16_t values[kCount][kLargestHead];
    Query queries[kCount];
    for (int i = 0; i < kCount; ++i) {
        const int begin = i % 3 ? 0 : random() % kSpanTokens;
        const int end = i % 4 ? begin + random() % (kSpanTokens + 1 - begin) : kSpanTokens;
        queries[i] = {values[i], score_scale * shorts_of(kKeyLength, values[i]), begin,
                      i == 7 ? begin : end};
    }
    const auto attend = [&](const Kernels& kernels, int first, int count) {
        std::pair<std::vector<Partial>, std::vector<float>> results(count, count * width);
        for (int i = 0; i < count; ++i) results.first[i].mix = &results.second[i * width];
        kernels.attend({pages, width, queries + first, count, results.first.data()});
        return results;
    };

    const auto expected = attend(kReferenceKernels, 0, kCount);
    for (const Kernels* kernels : available_kernels()) {
        const auto together = attend(*kernels, 0, kCount);
        for (int q = 0; q < kCount; ++q) {
            const auto by_itself = attend(*kernels, q, 1);
            const Partial &found = together.first[q], &truth = expected.first[q],
                          &alone = by_itself.first[0];
            CHECK_NEAR(found.total, truth.total, 2e-4f * truth.total);
            CHECK(found.total == alone.total);
            if (truth.total == 0) continue;
            CHECK_NEAR(found.largest, truth.largest, 1e-5f * std::abs(truth.largest));
            for (int i = 0; i < width; ++i) {
                CHECK_NEAR(found.mix[i], truth.mix[i], 1e-3f * truth.total);
                CHECK(found.mix[i] == alone.mix[i]);
            }
        }
    }
}

TEST(attention_matches_the_reference_alone_and_together) {
    for (int width : {16, 64, 80, 256}) {
        for (float score_scale : {1e-4f, 0.2f, 4.0f}) check_span(width, score_scale, false);
    }
}

TEST(attention_does_not_overflow_on_aligned_vectors) {
    for (int width : {64, 256}) check_span(width, 1, true);
}

}  // namespace
}  // namespace firstword::testing
