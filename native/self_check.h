// Holds a set of kernels to the reference kernels, on a toy model.
#pragma once

#include <deque>
#include <random>

#include "model.h"

namespace firstword {

// Seeded weights. No size is a multiple of a panel or a group, and every optional part is there.
class ToyModel {
  public:
    static constexpr int kVocabulary = 37;

    ToyModel(Format format, int kv_bits);
    ToyModel(const ToyModel&) = delete;

    Model model;

  private:
    float* noise(size_t count, size_t padded_count, float mean, float spread);
    Matrix matrix(Format format, int rows, int columns);

    std::minstd_rand random_;
    std::deque<std::vector<float>> owned_;
};

// Whether they give the reference's logits, in every format that they run. It takes milliseconds.
bool passes_self_check(const Kernels& kernels);

}  // namespace firstword
