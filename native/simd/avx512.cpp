// AVX-512 without VNNI: Skylake's Xeons.
#include "simd/avx512.h"

#include "kernels/vectorized.h"
#include "simd/without_vnni.h"

namespace firstword {
extern constexpr Kernels kAvx512Kernels = vectorized_kernels("avx512");
}
