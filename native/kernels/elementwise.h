// Kernels that pass once over a row of floats.
#pragma once

#include "simd/vectors.h"

namespace firstword {
namespace {

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;

FIRSTWORD_INLINE float larger(float a, float b) { return a > b ? a : b; }

FIRSTWORD_INLINE float largest_lane(Floats x) {
    return reduce(x, [](Floats a, Floats b) { return larger(a, b); });
}

// 2^x for x up to 127, to 3 parts in a million: a polynomial for the fraction, with the whole part
// added to its exponent. Below -100 it gives 2^-100, which stays clear of slow subnormal numbers.
FIRSTWORD_INLINE Floats power_of_two(Floats x) {
    x = larger(x, splat(-100));
    const Floats shifted = x + kRounder;
    const Floats fraction = x - (shifted - kRounder);
    Floats power = multiply_add(fraction, splat(9.582853e-3f), splat(5.590642e-2f));
    power = multiply_add(power, fraction, splat(0.2402410f));
    power = multiply_add(power, fraction, splat(0.6931242f));
    power = multiply_add(power, fraction, splat(1));
    return Floats(Words(power) + (Words(shifted) << 23));
}

float sum_squares(const float* values, int count) {
    Floats sums{};
    for (int i = 0; i < count; i += kLanes) {
        const auto x = load<Floats>(values + i);
        sums = multiply_add(x, x, sums);
    }
    return sum_lanes(sums);
}

float quantize_int16(const float* values, int count, float length, int16_t* shorts) {
    const float scale =
        larger(__builtin_sqrtf(sum_squares(values, count)) / length, kSmallestScale);
    const float inverse = 1 / scale;
    for (int i = 0; i < count; i += kLanes) {
        store(shorts + i, to_shorts(load<Floats>(values + i) * inverse));
    }
    return scale;
}

// Both activations are x times a sigmoid: (1 + tanh(y)) / 2 is the sigmoid of 2 y.
void gate(Activation activation, float* gates, const float* ups, int count) {
    const bool silu = activation == Activation::kSilu;
    const Floats linear = splat(kLog2E * (silu ? 1 : 2 * 0.7978845608f));
    const Floats cubic = linear * (silu ? 0 : 0.044715f);
    for (int i = 0; i < count; i += kLanes) {
        const auto x = load<Floats>(gates + i);
        const Floats exponent = x * multiply_add(x * cubic, x, linear);
        const Floats exp_negative = power_of_two(-larger(exponent, splat(-60)));
        store(gates + i, x * load<Floats>(ups + i) / (1 + exp_negative));
    }
}

float largest(const float* values, int count) {
    Floats tops = splat(-kInfinity);
    for (int i = 0; i < count; i += kLanes) tops = larger(tops, load<Floats>(values + i));
    return largest_lane(tops);
}

float mass_above(const float* values, int count, float floor, float top,
                 float inverse_temperature) {
    Floats masses{};
    for (int i = 0; i < count; i += kLanes) {
        const auto x = load<Floats>(values + i);
        masses += x > floor ? power_of_two((x - top) * (inverse_temperature * kLog2E)) : Floats{};
    }
    return sum_lanes(masses);
}

}  // namespace
}  // namespace firstword
