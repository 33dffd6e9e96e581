// Integer dot products on x86 without VNNI, where bytes are multiplied in pairs into 16 bits.
#pragma once

namespace firstword {
namespace {

constexpr bool kExactByteSums = false;  // a pair of products saturates at 32,767

FIRSTWORD_INLINE Ints as_operand(Ints offset_bytes) { return offset_bytes; }

FIRSTWORD_INLINE Ints widen_pairs(Ints shorts) {
    return multiply_short_pairs(shorts, Ints{} + 0x00010001);
}

struct ByteSums {
    Words sums;

    FIRSTWORD_INLINE void start() { sums = Words{}; }
    FIRSTWORD_INLINE void start(const int32_t& sum_start) { sums = Words(splat_word(&sum_start)); }
    FIRSTWORD_INLINE void add(Ints unsigned_bytes, Ints signed_bytes) {
        sums += Words(widen_pairs(multiply_byte_pairs(unsigned_bytes, signed_bytes)));
        FIRSTWORD_KEEP_IN_ORDER(sums);
    }
    FIRSTWORD_INLINE Ints total() const { return Ints(sums); }
};

// A lane holds two 16-bit sums, one for each half of the group: see kChainSize.
struct GroupSums {
    using Chains = uint16_t __attribute__((vector_size(4 * kLanes)));
    Chains chains;

    FIRSTWORD_INLINE void start(const ByteGroup& group) {
        chains = Chains(splat_word(group.chain_starts));
    }
    FIRSTWORD_INLINE void add(Ints unsigned_bytes, Ints signed_bytes) {
        chains += Chains(multiply_byte_pairs(unsigned_bytes, signed_bytes));
        FIRSTWORD_KEEP_IN_ORDER(chains);
    }
    FIRSTWORD_INLINE Ints total() const { return widen_pairs(Ints(chains)); }
};

struct ShortSums {
    Words sums;

    FIRSTWORD_INLINE void start() { sums = Words{}; }
    FIRSTWORD_INLINE void add(Ints a, Ints b) {
        sums += Words(multiply_short_pairs(a, b));
        FIRSTWORD_KEEP_IN_ORDER(sums);
    }
    FIRSTWORD_INLINE Ints total() const { return Ints(sums); }
};

}  // namespace
}  // namespace firstword
