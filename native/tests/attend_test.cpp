#include <algorithm>

#include "check.h"

namespace firstword::testing {
namespace {

constexpr int kQueries = 19;

// One span of seeded keys and values, and queries that see various parts of it. With `aligned`,
// every vector is the same along one axis: all its numbers, and so all sums, are at their largest.
struct Span {
    Span(const Kernels& kernels, HeadFormat head, float score_scale, bool aligned)
        : head(head), memory(kSpanPages * HeadPage::bytes(head) / sizeof(float)) {
        std::mt19937 random(head.width);
        const auto draw = [&](HeadKind kind, std::vector<float>& kept, int16_t* numbers) {
            auto values = gaussian(random, head.width, aligned ? 0 : 1);
            if (aligned) values[0] = 1;
            kept.insert(kept.end(), values.begin(), values.end());
            return kernels.quantize_head(head, kind, values.data(), (std::byte*)numbers);
        };
        pages.end = kSpanPages;
        for (int key = 0; key < kSpanTokens; ++key) {
            const int index = key / kPageTokens, slot = key % kPageTokens;
            auto* page = reinterpret_cast<HeadPage*>(&memory[memory.size() / kSpanPages * index]);
            pages.pages[index] = page;
            int16_t k[kLargestHead], v[kLargestHead];
            page->key_scales[slot] = draw(HeadKind::kKey, keys, k).scale;
            page->value_scales[slot] = draw(HeadKind::kValue, values, v).scale;
            if (head.number_bytes == 2) page->write(slot, head.width, k, v);
            if (head.number_bytes == 1) page->write(slot, head.width, (int8_t*)k, (int8_t*)v);
        }
        for (int i = 0; i < kQueries; ++i) {
            const int begin = i % 3 ? 0 : random() % kSpanTokens;
            const int end = i % 4 ? begin + random() % (kSpanTokens + 1 - begin) : kSpanTokens;
            Scale scale = draw(HeadKind::kQuery, asked, numbers[i]);
            scale.scale *= score_scale / head.transform_size();
            queries[i] = {(std::byte*)numbers[i], scale, begin, i == 7 ? begin : end};
        }
    }

    // [query][width], and zero for a query that sees nothing.
    std::vector<float> attend(const Kernels& kernels, int first, int count) const {
        std::vector<float> mixes(count * head.width);
        std::vector<Partial> results(count);
        for (int i = 0; i < count; ++i) results[i].mix = &mixes[i * head.width];
        kernels.attend({head, &pages, &pages, queries + first, count, results.data()});
        for (Partial& result : results) {
            if (result.total > 0) kernels.finish_head(head, &result, 1, 0);
        }
        return mixes;
    }

    // The same from the floats that were drawn.
    std::vector<float> exact(float score_scale) const {
        std::vector<float> mixes(kQueries * head.width);
        for (int q = 0, width = head.width; q < kQueries; ++q) {
            float total = 0, *mix = &mixes[q * width];
            for (int key = queries[q].begin; key < queries[q].end; ++key) {
                float score = 0;
                for (int i = 0; i < width; ++i)
                    score += asked[q * width + i] * keys[key * width + i];
                const float weight = std::exp2(score * score_scale);
                total += weight;
                for (int i = 0; i < width; ++i) mix[i] += weight * values[key * width + i];
            }
            for (int i = 0; total > 0 && i < width; ++i) mix[i] /= total;
        }
        return mixes;
    }

    HeadFormat head;
    std::vector<float> memory, keys, values, asked;
    SpanPages pages;
    int16_t numbers[kQueries][kLargestHead];
    Query queries[kQueries];
};

void check_near(const std::vector<float>& found, const std::vector<float>& expected, float error) {
    for (size_t i = 0; i < found.size(); ++i) CHECK_NEAR(found[i], expected[i], error);
}

void for_each_head(std::initializer_list<int> widths, const auto& body) {
    for (const Kernels* kernels : available_kernels()) {
        for (int width : widths) {
            for (int number_bytes : {1, 2}) body(*kernels, HeadFormat{width, number_bytes});
        }
    }
}

TEST(attention_is_close_to_the_true_one) {
    for_each_head({16, 64, 80, 96, 256, 512, 576}, [](const Kernels& kernels, HeadFormat head) {
        const float scale = 1.44f / std::sqrt(float(head.width));
        const Span span(kernels, head, scale, false);
        check_near(span.attend(kernels, 0, kQueries), span.exact(scale),
                   head.number_bytes == 1 ? 0.04f : 1e-3f);
    });
}

TEST(attention_matches_the_reference_alone_and_together) {
    for_each_head({16, 80, 128}, [](const Kernels& kernels, HeadFormat head) {
        for (float score_scale : {1e-4f, 4.0f}) {
            const Span span(kernels, head, score_scale, false);
            const auto together = span.attend(kernels, 0, kQueries);
            check_near(together, span.attend(kReferenceKernels, 0, kQueries),
                       head.number_bytes == 1 ? 0.04f : 1e-3f);
            for (int q = 0; q < kQueries; ++q) {
                const auto alone = span.attend(kernels, q, 1);
                CHECK(std::equal(alone.begin(), alone.end(), &together[q * head.width]));
            }
        }
    });
}

TEST(attention_does_not_overflow_on_aligned_vectors) {
    for_each_head({64, 256}, [](const Kernels& kernels, HeadFormat head) {
        const Span span(kernels, head, 20.5f, true);
        check_near(span.attend(kernels, 0, kQueries), span.exact(20.5f), 1e-3f);
        float mix[kLargestHead];
        Partial result = {0, 0, mix};
        kernels.attend({head, &span.pages, &span.pages, span.queries, 1, &result});
        CHECK(result.largest == 21);
    });
}

}  // namespace
}  // namespace firstword::testing
