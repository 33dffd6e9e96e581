// AVX-512 with VNNI: Intel since Cascade Lake, AMD since Zen 4.
#include "kernels/vectorized.h"
#include "simd/avx512.h"
#include "simd/with_vnni.h"

namespace firstword {
extern constexpr Kernels kAvx512VnniKernels = vectorized_kernels("avx512-vnni");
}
