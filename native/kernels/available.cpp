#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace firstword {

using Multiply = void (*)(const Product&);

extern const Kernels kAvx2Kernels, kAvxVnniKernels, kAvx512Kernels, kAvx512VnniKernels;
extern const Kernels kNeonKernels;
extern const Multiply kAmxMultiply, kI8mmMultiply;

namespace {

[[maybe_unused]] Kernels with_multiply(Kernels kernels, const char* name, int tile_tokens,
                                       Multiply multiply) {
    kernels.name = name;
    kernels.tile_tokens = tile_tokens;
    kernels.multiply = multiply;
    return kernels;
}

#if defined(__x86_64__)

// Linux gives a process the tile registers only if it asks, and may refuse.
[[maybe_unused]] bool may_use_amx() {
#if defined(__linux__)
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}

std::vector<const Kernels*> vector_kernels() {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
#if defined(FIRSTWORD_EMULATE)
    const bool avx512 = true, avx512_vnni = true, avx_vnni = true, amx = true;
#else
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // older compilers have no names for these bits
    const bool avx512 = __builtin_cpu_supports("avx512bw");
    const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
    const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
    const bool amx = avx512_vnni && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) &&
                     (edx >> 24 & 3) == 3 && may_use_amx();
#endif
    static const Kernels amx_kernels = with_multiply(kAvx512VnniKernels, "amx", 32, kAmxMultiply);
    std::vector<const Kernels*> kernels;
    if (amx) kernels.push_back(&amx_kernels);
    if (avx512_vnni) kernels.push_back(&kAvx512VnniKernels);
    if (avx_vnni) kernels.push_back(&kAvxVnniKernels);
    if (avx512) kernels.push_back(&kAvx512Kernels);
    kernels.push_back(&kAvx2Kernels);
    return kernels;
}

#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))

std::vector<const Kernels*> vector_kernels() {
#if defined(__linux__)
    constexpr unsigned long kDotProduct = 1 << 20, kI8mm = 1 << 13;  // HWCAP_ASIMDDP, HWCAP2_I8MM
    if (!(getauxval(AT_HWCAP) & kDotProduct)) return {};
    const bool i8mm = getauxval(AT_HWCAP2) & kI8mm;
#else
    int i8mm = 0;  // every Arm Mac has the dot product
    size_t size = sizeof i8mm;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0);
#endif
    static const Kernels i8mm_kernels = with_multiply(kNeonKernels, "neon-i8mm", 6, kI8mmMultiply);
    if (i8mm) return {&i8mm_kernels, &kNeonKernels};
    return {&kNeonKernels};
}

#else

std::vector<const Kernels*> vector_kernels() { return {}; }

#endif

}  // namespace

std::vector<const Kernels*> available_kernels() {
    std::vector<const Kernels*> kernels = vector_kernels();
    kernels.push_back(&kReferenceKernels);
    return kernels;
}

}  // namespace firstword
