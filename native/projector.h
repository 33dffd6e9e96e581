#pragma once

#include <initializer_list>

#include "model.h"
#include "rows.h"
#include "thread_pool.h"

namespace firstword {

struct Projection {
    const Matrix& matrix;
    const Rows<float>& outputs;  // [token][row]
    Write write = Write::kStore;
};

// The linear layers: `encode` (quantize) the tokens' inputs, then `multiply` them.
class Projector {
  public:
    Projector(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

    // For `matrix`, and any other with the same balance. input_of(token, scratch) gives a token's
    // values, padded with zeros to whole groups. It runs in parallel, and may put them in
    // `scratch`.
    template <class InputOf>
    void encode(const Matrix& matrix, int tokens, const InputOf& input_of) {
        make_room(matrix, tokens);
        const auto encode_token = [&](int token) {
            const int width = matrix.groups() * kGroupSize;
            float* scratch = scratch_row(width);
            std::fill(scratch + matrix.columns, scratch + width, 0.0f);
            const float* values = input_of(token, scratch);
            for (int i = 0; matrix.energy && i < width; ++i)
                matrix.energy[i] += values[i] * values[i];
            kernels_.encode(matrix.format, values, matrix.balance, matrix.groups(), scratch,
                            block(token / block_tokens_), token % block_tokens_);
        };
        if (!matrix.energy) return pool_.for_each(tokens, encode_token);
        for (int token = 0; token < tokens; ++token) encode_token(token);
    }

    // All of them read the inputs that were encoded last.
    void multiply(std::initializer_list<Projection> projections);

  private:
    void make_room(const Matrix& matrix, int tokens);
    Inputs block(int index) const { return {groups_[index], block_tokens_, scales_[index]}; }

    const Kernels& kernels_;
    ThreadPool& pool_;
    int tokens_ = 0, block_tokens_ = 0;
    Rows<std::byte> groups_;  // by block of tokens
    Rows<Scale> scales_;
};

}  // namespace firstword
