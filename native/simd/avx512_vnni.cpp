// AVX-512 with VNNI: Intel since Cascade Lake, AMD since Zen 4.
#include "simd/avx512.h"
#include "simd/with_vnni.h"

#include "kernels/vectorized.h"

namespace firstword {
extern constexpr Kernels kAvx512VnniKernels = vectorized_kernels("avx512-vnni");
}
