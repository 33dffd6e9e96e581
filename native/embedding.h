#pragma once

#include "pass.h"

namespace firstword {

// Gives the tokens of a step their first residuals, and their inputs to each layer, if any.
class Embedding {
  public:
    Embedding(const Source& source, int layers, Pass& pass);

    void run(Pass& pass) const;

  private:
    void make_layer_inputs(Pass& pass) const;
    float* embed(const Token& token, float* row) const;

    const Matrix table_;
    const float scale_;
    const int input_size_;  // of one layer
    Matrix layer_table_, layer_projection_;
    const float* layer_norm_ = nullptr;
};

}  // namespace firstword
