// Vector types and the operations that every compiler gets right without intrinsics.
//
// An instruction set's file defines FIRSTWORD_LANES, includes this, adds its own wrappers and then
// includes kernels/vectorized.h. All of it has internal linkage: the linker must never hand code
// compiled for one instruction set to another.
#pragma once

#include <cstring>
#include <utility>

#include "kernels.h"
#include "numerics.h"

// Unrolled, emulated or sanitized kernels take many minutes to compile.
#if defined(FIRSTWORD_EMULATE) || defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define FIRSTWORD_UNROLL
#else
#define FIRSTWORD_UNROLL _Pragma("GCC unroll 16")
#endif
#define FIRSTWORD_INLINE inline __attribute__((always_inline))
// A function with the registers to itself: all that it calls is inlined, and it never is.
#define FIRSTWORD_KERNEL __attribute__((flatten, noinline))

namespace firstword {
namespace {

constexpr int kLanes = FIRSTWORD_LANES;
constexpr int kPanelVectors = kPanelRows / kLanes;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using EachLane = std::make_integer_sequence<int, kLanes>;

template <class Vector>
FIRSTWORD_INLINE Vector load(const void* from) {
    Vector vector;
    std::memcpy(&vector, from, sizeof vector);
    return vector;
}

template <class Vector>
FIRSTWORD_INLINE void store(void* to, Vector vector) {
    std::memcpy(to, &vector, sizeof vector);
}

FIRSTWORD_INLINE Floats splat(float value) { return value - Floats{}; }
FIRSTWORD_INLINE Ints splat_word(const void* from) { return load<int32_t>(from) - Ints{}; }
FIRSTWORD_INLINE Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }
FIRSTWORD_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }

template <int... kLane>
FIRSTWORD_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
    return Ints{kLane...};
}

// Exchanges each lane with the one `kDistance` away.
template <int kDistance, class Vector, int... kLane>
FIRSTWORD_INLINE Vector exchange(Vector x, std::integer_sequence<int, kLane...>) {
    return Vector{x[kLane ^ kDistance]...};
}

template <int kDistance = kLanes / 2, class Vector, class Combine>
FIRSTWORD_INLINE auto reduce(Vector x, Combine combine) {
    x = combine(x, exchange<kDistance>(x, EachLane{}));
    if constexpr (kDistance == 1) {
        return x[0];
    } else {
        return reduce<kDistance / 2>(x, combine);
    }
}

template <class Vector>
FIRSTWORD_INLINE auto sum_lanes(Vector x) {
    return reduce(x, [](Vector a, Vector b) { return a + b; });
}

}  // namespace
}  // namespace firstword
