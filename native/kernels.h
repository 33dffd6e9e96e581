// The inner loops, as a table with one instance for each instruction set.
//
// A token's result never depends on which other tokens share the call. That is what makes replies
// bit-identical however they were batched, chunked or threaded.
#pragma once

#include <vector>

#include "formats.h"

namespace firstword {

enum class Activation { kSilu, kGeluTanh };

// Neighbouring panels times some tokens: sums[panel * tokens + token][row].
struct PanelProduct {
    const void* tiles;
    const void* inputs;  // F32Group for kF32, otherwise ByteGroup
    int groups;
    int input_stride;  // from one group of a token to its next, counted in groups
    int tokens;
    float (*sums)[kPanelRows];
    int panels = 1;
    int tile_tokens = 0;  // the most tokens in one register tile; zero for the default
};

struct Query {
    const int16_t* values;
    float scale;  // turns a dot product into a base-2 score: it includes log2(e)
    int begin;    // it sees the keys in [begin, end), counted from the start of the span
    int end;
};

// The state of an online softmax over some keys. Attention's output is mix / total.
struct Partial {
    float largest;  // max(score)
    float total;    // sum(2^(score - largest)); zero if it saw no key
    float* mix;     // sum(2^(score - largest) * value)
};

constexpr int kMostQueries = 48;

// Up to kMostQueries queries, against one head's keys and values in one span.
struct SpanAttention {
    const HeadPage* const* pages;  // only those that a query sees are read
    int width;
    const Query* queries;
    int count;
    Partial* results;
};

struct Kernels {
    const char* name;
    int widest_tile;  // in tokens
    int tile_panels;  // how many panels one register tile covers

    // group = int8(hadamard(values * balance)), for 64 values
    void (*quantize_int8)(const float* values, const float* balance, ByteGroup* group);
    void (*multiply)(Format format, const PanelProduct& product);
    void (*attend)(const SpanAttention& attention);

    // In the following, `count` is a multiple of 16.
    float (*sum_squares)(const float* values, int count);
    // shorts = round(values / scale), with scale = L2 norm / length. Returns the scale.
    float (*quantize_int16)(const float* values, int count, float length, int16_t* shorts);
    // gates = activation(gates) * ups
    void (*gate)(Activation activation, float* gates, const float* ups, int count);
    float (*largest)(const float* values, int count);
    // sum(exp((value - top) * inverse_temperature)) over the values above `floor`
    float (*mass_above)(const float* values, int count, float floor, float top,
                        float inverse_temperature);
};

extern const Kernels kReferenceKernels;

// Those that this CPU can run, the fastest first and the reference kernels last.
std::vector<const Kernels*> available_kernels();

}  // namespace firstword
