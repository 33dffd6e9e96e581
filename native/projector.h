#pragma once

#include <initializer_list>

#include "model.h"
#include "rows.h"
#include "thread_pool.h"

namespace firstword {

struct Projection {
    const Matrix& matrix;
    const Rows<float>& outputs;  // [input][first_column + row]
    Write write = Write::kStore;
    Activation activation = {};  // for kGate
    int first_column = 0;
};

// The next `inputs` go to this matrix of a stack.
struct Share {
    int matrix, inputs;
};

// The linear layers: `encode` (quantize) some inputs, then `multiply` them.
class Projector {
  public:
    Projector(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

    // For `stack`, and any other with the same balance. input_of(input, scratch) gives an input's
    // values, with room after them to be padded to whole groups. It runs in parallel, and may put
    // them in `scratch`.
    template <class InputOf>
    void encode(const Matrix& stack, std::span<const Share> shares, const InputOf& input_of) {
        divide(stack, shares);
        const auto encode_one = [&](int input) {
            const Run& run = runs_[run_of_[input]];
            const Matrix matrix = stack[run.matrix];
            const int width = matrix.groups() * kGroupSize;
            float* scratch = scratch_row(width);
            float* values = input_of(input, scratch);
            std::fill(values + matrix.columns, values + width, 0.0f);
            for (int i = 0; matrix.energy && i < width; ++i)
                matrix.energy[i] += values[i] * values[i];
            kernels_.encode(matrix.format, values, matrix.balance, matrix.groups(), scratch,
                            inputs_of(run), input - run.first);
        };
        if (!stack.energy) return pool_.for_each(run_of_.size(), encode_one);
        for (int input = 0; input < std::ssize(run_of_); ++input) encode_one(input);
    }

    template <class InputOf>
    void encode(const Matrix& matrix, int inputs, const InputOf& input_of) {
        const Share all = {0, inputs};
        encode(matrix, {&all, 1}, input_of);
    }

    // In place of `encode`: input i is a copy of input sources[i] of `from`.
    void gather(const Matrix& stack, std::span<const Share> shares, const Projector& from,
                const int* sources);

    // All of them read the inputs that were encoded last.
    void multiply(std::initializer_list<Projection> projections);

  private:
    // Inputs of one matrix that stay in cache together.
    struct Run {
        int matrix, first, count;
        size_t offset;  // in `groups_`
    };

    void divide(const Matrix& stack, std::span<const Share> shares);
    Inputs inputs_of(const Run& run) const {
        return {groups_[0] + run.offset, run.count, scales_[run.first]};
    }

    const Kernels& kernels_;
    ThreadPool& pool_;
    std::vector<Run> runs_;
    std::vector<int> run_of_;  // each input's
    Rows<std::byte> groups_;
    Rows<Scale> scales_;
};

}  // namespace firstword
