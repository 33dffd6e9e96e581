// AVX-VNNI: Intel's laptops and desktops since Alder Lake.
#include "simd/avx2.h"
#include "simd/with_vnni.h"

namespace firstword {
namespace {
// 6 tokens x 2 vectors: twelve sums, two of weights and one broadcast fill 15 of the 16 registers.
constexpr int kTileTokens = 6;
}  // namespace
}  // namespace firstword

#include "kernels/vectorized.h"

namespace firstword {
extern constexpr Kernels kAvxVnniKernels = vectorized_kernels("avx-vnni");
}
