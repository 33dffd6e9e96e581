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

}  // namespace
}  // namespace firstword::testing
