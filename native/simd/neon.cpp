// Arm NEON with the dot product: Apple silicon, Graviton 2 and later, Raspberry Pi 5.
#include "simd/neon.h"

#include "kernels/vectorized.h"

namespace firstword {
extern constexpr Kernels kNeonKernels = vectorized_kernels("neon-dotprod");
}
