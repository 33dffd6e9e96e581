// Integer dot products on x86 with VNNI: one instruction each.
#pragma once

namespace firstword {
namespace {

constexpr bool kExactByteSums = true;

FIRSTWORD_INLINE Ints as_operand(Ints offset_bytes) { return offset_bytes; }

struct ByteSums {
    Ints sums;

    FIRSTWORD_INLINE void start() { sums = Ints{}; }
    FIRSTWORD_INLINE void start(const int32_t& sum_start) { sums = splat_word(&sum_start); }
    FIRSTWORD_INLINE void start(const ByteGroup& group) { start(group.sum_start); }
    FIRSTWORD_INLINE void add(Ints unsigned_bytes, Ints signed_bytes) {
        FIRSTWORD_VNNI(dpbusd, sums, unsigned_bytes, signed_bytes);
    }
    FIRSTWORD_INLINE Ints total() const { return sums; }
};

using GroupSums = ByteSums;

struct ShortSums {
    Ints sums;

    FIRSTWORD_INLINE void start() { sums = Ints{}; }
    FIRSTWORD_INLINE void add(Ints a, Ints b) { FIRSTWORD_VNNI(dpwssd, sums, a, b); }
    FIRSTWORD_INLINE Ints total() const { return sums; }
};

}  // namespace
}  // namespace firstword
