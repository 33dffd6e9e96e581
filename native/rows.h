#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <memory>
#include <vector>

#include "kernels.h"

namespace firstword {

// Working memory: rows of equal width that start on cache lines. It grows and never shrinks.
template <class T>
class Rows {
  public:
    void reshape(size_t count, size_t width) {
        width_ = width;
        if (storage_.size() < count * width + kSlack) storage_.assign(count * width + kSlack, T{});
        void* first = storage_.data();
        size_t space = storage_.size() * sizeof(T);
        first_ = static_cast<T*>(std::align(64, count * width * sizeof(T), first, space));
    }
    size_t width() const { return width_; }
    T* operator[](size_t row) const { return first_ + row * width_; }

  private:
    static constexpr size_t kSlack = 64;
    std::vector<T> storage_;
    T* first_ = nullptr;
    size_t width_ = 0;
};

// A row for the calling thread alone, which holds whatever its last user left.
inline float* scratch_row(size_t width) {
    thread_local Rows<float> scratch;
    scratch.reshape(1, width);
    return scratch[0];
}

// Root-mean-square normalization. `values` is padded with zeros to a multiple of 16.
inline void normalize(const Kernels& kernels, const float* values, int size, const float* gains,
                      float epsilon, float* normalized) {
    const float mean_square = kernels.sum_squares(values, round_up(size, 16)) / size;
    const float factor = 1 / std::sqrt(mean_square + epsilon);
    for (int i = 0; i < size; ++i) normalized[i] = values[i] * factor * gains[i];
}

}  // namespace firstword
