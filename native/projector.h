#pragma once

#include <algorithm>

#include "model.h"
#include "rows.h"
#include "thread_pool.h"

namespace firstword {

// The linear layers: `encode` (quantize) each token's input, then `multiply` them all.
class Projector {
  public:
    Projector(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

    int widest_tile() const { return kernels_.widest_tile; }
    void set_tile(int tokens) { tile_tokens_ = std::max(0, tokens); }

    // Makes room for the inputs of `matrix`, and of any other with the same balance.
    void prepare(const Matrix& matrix, int tokens);
    // `values` is padded with zeros to whole groups. Different tokens may be encoded in parallel.
    void encode(const Matrix& matrix, int token, const float* values);

    // outputs[token][row] = product
    void multiply(const Matrix& matrix, Rows<float>& outputs);
    // outputs[token][row] += product
    void multiply_and_add(const Matrix& matrix, Rows<float>& outputs);
    // outputs[token][row] = activation(gate's product) * up's product
    void multiply_gated(const Matrix& gate_up, Activation activation, Rows<float>& outputs);

  private:
    template <class Finish>
    void for_each_product(const Matrix& matrix, int most_panels, const Finish& finish);
    template <class Write>
    void write_products(const Matrix& matrix, Rows<float>& outputs, const Write& write);
    void gather_energy(const Matrix& matrix) const;

    const Kernels& kernels_;
    ThreadPool& pool_;
    int tokens_ = 0;
    int tile_tokens_ = 0;
    Rows<F32Group> floats_;  // [group][token]
    Rows<ByteGroup> bytes_;
};

}  // namespace firstword
