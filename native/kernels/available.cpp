#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace firstword {

extern const Kernels kAvx2Kernels, kAvx512Kernels, kNeonKernels;

std::vector<const Kernels*> available_kernels() {
    std::vector<const Kernels*> kernels;
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(FIRSTWORD_EMULATE_AVX512)
    const bool avx512 = avx2;
#else
    const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
#endif
    if (avx512) kernels.push_back(&kAvx512Kernels);
    if (avx2) kernels.push_back(&kAvx2Kernels);
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) kernels.push_back(&kNeonKernels);
#elif defined(__aarch64__) && defined(__APPLE__)
    kernels.push_back(&kNeonKernels);  // every Arm Mac has the dot product
#endif
    kernels.push_back(&kReferenceKernels);
    return kernels;
}

}  // namespace firstword
