#pragma once

#include "model.h"
#include "thread_pool.h"

namespace firstword {

size_t packed_bytes(Format format, int rows, int columns);

// Turns a row-major matrix into tiles, padded with zeros to whole panels and groups. If a
// `rough` result will do, q4 does not search for its scales.
void pack(Format format, const float* weights, int rows, int columns, void* tiles, ThreadPool& pool,
          bool rough = false);

// Reads one row of a matrix back, padded to whole groups.
void unpack_row(const Matrix& matrix, int row, float* weights);

}  // namespace firstword
