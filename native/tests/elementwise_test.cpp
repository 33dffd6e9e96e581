#include "check.h"
#include "kernels.h"

namespace firstword::testing {
namespace {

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

TEST(scaled_sums_and_soft_caps_are_close_to_the_true_ones) {
    std::mt19937 random(3);
    for (const Kernels* kernels : available_kernels()) {
        for (float size : {0.1f, 30.0f, 1e6f}) {
            const auto values = gaussian(random, 48, size);
            std::vector<float> sums(64, 2), capped = values;
            kernels->add_scaled(values.data(), 0.25f, 48, sums.data());
            kernels->soft_cap(capped.data(), 48, 30);
            for (int i = 0; i < 48; ++i) {
                CHECK(sums[i] == 2 + values[i] / 4);
                CHECK_NEAR(capped[i], 30 * std::tanh(values[i] / 30), 1e-4f);
            }
            CHECK(sums[48] == 2);
        }
    }
}

}  // namespace
}  // namespace firstword::testing
