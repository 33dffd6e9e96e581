// The x86 intrinsics, or portable stand-ins that let any x86-64 with AVX2 test every kernel.
#pragma once

#if defined(FIRSTWORD_EMULATE)
#include "tests/emulated_x86.h"
#else
#include <immintrin.h>

// GCC copies the sums around the intrinsics of VNNI, and spills them. So this is assembly.
#if defined(__AVX512VNNI__) && FIRSTWORD_LANES == 16
#define FIRSTWORD_VNNI(name, sums, a, b) asm("vp" #name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#else
#define FIRSTWORD_VNNI(name, sums, a, b) \
    asm("%{vex%} vp" #name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#endif
// Integer addition is associative, so a compiler may compute all the products first and spill them
// to the stack. This barrier stops that.
#define FIRSTWORD_KEEP_IN_ORDER(sums) asm volatile("" : "+v"(sums))
#endif

#include "simd/vectors.h"
