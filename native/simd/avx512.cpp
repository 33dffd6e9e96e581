// AVX-512 without VNNI: Skylake's Xeons.
#include "simd/avx512.h"
#include "simd/without_vnni.h"

#include "kernels/vectorized.h"

namespace firstword {
extern constexpr Kernels kAvx512Kernels = vectorized_kernels("avx512");
}
