// AVX2 with FMA: Intel since Haswell, AMD since Zen.
#include "simd/avx2.h"
#include "simd/without_vnni.h"

namespace firstword {
namespace {
// 5 tokens x 2 vectors: ten sums, two of weights, one broadcast and two products in flight fill 15
// of the 16 registers.
constexpr int kTileTokens = 5;
}  // namespace
}  // namespace firstword

#include "kernels/vectorized.h"

namespace firstword {
extern constexpr Kernels kAvx2Kernels = vectorized_kernels("avx2");
}
