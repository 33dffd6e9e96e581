// Stand-ins for the x86 instructions past AVX2. SIMDe has the vector ones, and no emulator that
// Debian ships has AMX, so its tiles are modelled here on the pseudocode of Intel's manual.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#define FIRSTWORD_KEEP_IN_ORDER(sums)
#define FIRSTWORD_VNNI(name, sums, a, b) emulated::name(sums, a, b)

namespace emulated {
namespace {

// sums[lane] += the dot product of that lane's numbers in a and b, wrapping around
template <class A, class B>
void add_dots(void* sums, const void* a, const void* b, int lanes) {
    constexpr int n = 4 / sizeof(A);
    uint32_t totals[16];
    A first[16 * n];
    B second[16 * n];
    std::memcpy(totals, sums, 4 * lanes);
    std::memcpy(first, a, 4 * lanes);
    std::memcpy(second, b, 4 * lanes);
    for (int i = 0; i < lanes * n; ++i) totals[i / n] += uint32_t(first[i] * second[i]);
    std::memcpy(sums, totals, 4 * lanes);
}

void dpbusd(auto& sums, auto a, auto b) { add_dots<uint8_t, int8_t>(&sums, &a, &b, sizeof a / 4); }
void dpwssd(auto& sums, auto a, auto b) { add_dots<int16_t, int16_t>(&sums, &a, &b, sizeof a / 4); }

auto low_bytes(auto words) {
    std::array<uint8_t, 16> bytes;
    for (int i = 0; i < 16; ++i) bytes[i] = reinterpret_cast<const uint8_t*>(&words)[4 * i];
    return bytes;
}

struct TileRegisters {
    uint8_t config[64];
    uint8_t bytes[8][16][64];

    int rows(int tile) const { return config[0] == 1 ? config[48 + tile] : (std::abort(), 0); }
    int row_bytes(int tile) const { return config[16 + 2 * tile]; }

    void load(int tile, const void* from, size_t stride) {
        for (int row = 0; row < rows(tile); ++row) {
            std::memcpy(bytes[tile][row], (const char*)from + row * stride, row_bytes(tile));
        }
    }
    void store(int tile, void* to, size_t stride) const {
        for (int row = 0; row < rows(tile); ++row) {
            std::memcpy((char*)to + row * stride, bytes[tile][row], row_bytes(tile));
        }
    }
    void dpbsud(int sums, int a, int b) {
        if (rows(sums) != rows(a) || row_bytes(a) != 4 * rows(b)) std::abort();
        for (int m = 0; m < rows(sums); ++m) {
            for (int k = 0; k < rows(b); ++k) {
                uint8_t repeated[64];
                for (int i = 0; i < 64; ++i) repeated[i] = bytes[a][m][4 * k + i % 4];
                add_dots<int8_t, uint8_t>(bytes[sums][m], repeated, bytes[b][k], row_bytes(b) / 4);
            }
        }
    }
};

[[maybe_unused]] thread_local TileRegisters tiles;

}  // namespace
}  // namespace emulated

// Debian 12's SIMDe lacks the first, and gives the second's alias the wrong arguments.
#undef _mm512_cvtepi32_epi8
#undef _mm512_madd_epi16
#define _mm512_cvtepi32_epi8 emulated::low_bytes
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbsud
#define _tile_loadconfig(from) std::memcpy(emulated::tiles.config, from, 64)
#define _tile_release() (emulated::tiles = {})
#define _tile_zero(tile) std::memset(emulated::tiles.bytes[tile], 0, 1024)
#define _tile_loadd emulated::tiles.load
#define _tile_stored emulated::tiles.store
#define _tile_dpbsud emulated::tiles.dpbsud
