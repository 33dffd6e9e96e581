// Just enough of a test framework, so that a cross compiler needs nothing but this folder.
#pragma once

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "kernels.h"

namespace firstword::testing {

struct Test {
    Test(const char* name, void (*body)());
};

[[noreturn]] void fail(const char* file, int line, const std::string& what);

inline std::vector<float> gaussian(std::mt19937& random, size_t count, float deviation = 1) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>(0, deviation)(random);
    return values;
}

void for_each_kernels_and_format(const auto& body) {
    for (const Kernels* kernels : available_kernels()) {
        for (Format format : {Format::kF32, Format::kQ8, Format::kQ4, Format::kQ8Rows}) {
            if (format != Format::kQ8Rows || format == kernels->q8_format) body(*kernels, format);
        }
    }
}

}  // namespace firstword::testing

#define TEST(name)                                                   \
    static void name();                                              \
    static const firstword::testing::Test name##_entry(#name, name); \
    static void name()

#define CHECK(condition) \
    ((condition) ? void() : firstword::testing::fail(__FILE__, __LINE__, #condition))

#define CHECK_NEAR(found, expected, tolerance)     \
    (std::abs((found) - (expected)) <= (tolerance) \
         ? void()                                  \
         : firstword::testing::fail(               \
               __FILE__, __LINE__, std::to_string(found) + " is not " + std::to_string(expected)))
