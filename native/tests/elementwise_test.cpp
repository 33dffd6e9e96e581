#include "check.h"
#include "kernels.h"

namespace firstword::testing {
namespace {

TEST(gates_match_the_reference_from_tiny_to_huge) {
    std::mt19937 random(1);
    for (const Kernels* kernels : available_kernels()) {
        for (Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
            for (float size : {0.0f, 1e-10f, 1.0f, 8.0f, 200.0f, 1e9f}) {
                auto found = gaussian(random, 64, size), expected = found;
                const auto ups = gaussian(random, 64);
                kernels->gate(activation, found.data(), ups.data(), 64);
                kReferenceKernels.gate(activation, expected.data(), ups.data(), 64);
                for (int i = 0; i < 64; ++i) {
                    CHECK_NEAR(found[i], expected[i], 2e-5f * std::abs(expected[i]) + 1e-6f);
                }
            }
        }
    }
}

TEST(sums_and_extremes_match_the_reference) {
    std::mt19937 random(2);
    const Kernels& reference = kReferenceKernels;
    for (const Kernels* kernels : available_kernels()) {
        for (int count : {16, 80, 1008}) {
            auto values = gaussian(random, count, 30);
            const float squares = reference.sum_squares(values.data(), count);
            CHECK_NEAR(kernels->sum_squares(values.data(), count), squares, 1e-5f * squares);

            values[3] = -INFINITY;
            const float top = reference.largest(values.data(), count);
            CHECK(kernels->largest(values.data(), count) == top);
            for (float floor : {-INFINITY, values[7], top}) {
                const float mass = reference.mass_above(values.data(), count, floor, top, 0.1f);
                CHECK_NEAR(kernels->mass_above(values.data(), count, floor, top, 0.1f), mass,
                           2e-5f * mass);
            }
        }
    }
}

TEST(int16_quantization_matches_the_reference) {
    std::mt19937 random(3);
    std::vector<float> spike(64);
    spike[9] = -3e8f;
    for (const Kernels* kernels : available_kernels()) {
        for (const auto& values : {gaussian(random, 64), spike, std::vector<float>(64)}) {
            int16_t found[64], expected[64];
            const float scale =
                kReferenceKernels.quantize_int16(values.data(), 64, kKeyLength, expected);
            CHECK_NEAR(kernels->quantize_int16(values.data(), 64, kKeyLength, found), scale,
                       1e-6f * scale);
            for (int i = 0; i < 64; ++i) CHECK_NEAR(found[i], expected[i], 1);
        }
    }
}

}  // namespace
}  // namespace firstword::testing
