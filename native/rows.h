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

// Whole groups, and a cache line more, so that rows do not all fall into the same cache sets.
inline int padded(int width) { return round_up(width, kGroupSize) + 16; }

inline void scale_row(float* values, int size, float factor) {
    for (int i = 0; i < size; ++i) values[i] *= factor;
}

inline float inverse_rms(const Kernels& kernels, const float* values, int size, float epsilon) {
    const int whole = size - size % 16;
    float squares = kernels.sum_squares(values, whole);
    for (int i = whole; i < size; ++i) squares += values[i] * values[i];
    return 1 / std::sqrt(squares / size + epsilon);
}

// Root-mean-square normalization.
inline void normalize(const Kernels& kernels, const float* values, int size, const float* gains,
                      float epsilon, float* normalized) {
    const float factor = inverse_rms(kernels, values, size, epsilon);
    for (int i = 0; i < size; ++i) normalized[i] = values[i] * factor * gains[i];
}

}  // namespace firstword
