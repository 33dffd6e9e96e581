// An architecture as data. It points into memory that the caller owns and has checked for size.
#pragma once

#include <vector>

#include "kernels.h"

namespace firstword {

enum class Activation { kSilu, kGeluTanh };

struct Matrix {
    Format format = Format::kF32;
    int rows = 0, columns = 0;
    const std::byte* tiles = nullptr;
    const float* balance = nullptr;  // multiplies each input, and the weights are divided by it
    const float* bias = nullptr;     // optional, padded to whole panels
    float* energy = nullptr;         // optional: receives each input's sum of squares

    int panels() const { return divide_up(rows, kPanelRows); }
    int groups() const { return divide_up(columns, kGroupSize); }
};

struct Rotary {
    std::vector<float> frequencies;  // RoPE's, one for each pair of rotated dimensions
    float magnitude = 1;
};

struct Layer {
    const float* attention_norm;
    Matrix query_key;  // the rows of the queries, then those of the keys
    Matrix value;
    const float* query_norm;  // optional, like key_norm and the two output norms
    const float* key_norm;
    int rotary;  // an index into Model::rotaries
    int window;  // how many tokens a query sees, itself included
    Matrix attention_output;
    const float* attention_output_norm;
    const float* mlp_norm;
    Matrix gate_up;  // a panel of the gate, then the same panel of the up projection, and so on
    Matrix down;
    const float* mlp_output_norm;
};

struct Shape {
    int hidden_size, heads, kv_heads, head_size;
    float embedding_scale, norm_epsilon, attention_scale;
    Activation activation;
    int kv_bits;  // 8 or 16

    int group() const { return heads / kv_heads; }  // the query heads that share a KV head
    HeadFormat head() const { return {round_up(head_size, 16), kv_bits / 8}; }
    size_t page_bytes(size_t layers) const { return layers * kv_heads * HeadPage::bytes(head()); }
};

struct Model {
    Shape shape;
    std::vector<Rotary> rotaries;
    std::vector<Layer> layers;
    const float* final_norm;
    Matrix embedding, head;  // the same matrix, if they are tied
};

// Consecutive tokens of one sequence, within a step.
struct Segment {
    int start;
    std::vector<int> tokens;
    std::vector<int> pages;  // of the whole sequence so far
    int outputs;             // how many of its last tokens need logits
    // If it goes on from a pause: the layers that it has passed, and [token][hidden_size] after
    // them.
    int layers_done = 0;
    const float* residuals = nullptr;

    int length() const { return static_cast<int>(tokens.size()); }
};

}  // namespace firstword
