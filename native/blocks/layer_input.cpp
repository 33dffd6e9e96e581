#include "pass.h"

namespace firstword {
namespace {

class LayerInput : public Block {
  public:
    LayerInput(const Source& source, const Pass& pass)
        : size_(source.size("size", 1, pass.layer_inputs.width())),
          first_(source.size("first_input", 0, pass.layer_inputs.width() - size_)),
          gate_(source.matrix("input_gate", size_, pass.hidden_size)),
          output_(source.matrix("input_output", pass.hidden_size, size_)),
          output_norm_(source.vector("input_output_norm", pass.hidden_size)),
          activation_(source.activation()) {}

    void run(Pass& pass) const override {
        Rows<float>& gates = pass.work[0];
        pass.make_room(gates, size_);
        pass.projector.encode(gate_, pass.count(),
                              [&](int token, float*) { return pass.residuals[token]; });
        pass.projector.multiply({{gate_, gates}});
        pass.projector.encode(output_, pass.count(), [&](int token, float* scratch) {
            const float* inputs = pass.layer_inputs[pass.tokens[token].number] + first_;
            for (int i = 0; i < size_; ++i) {
                scratch[i] = activate(activation_, gates[token][i], inputs[i]);
            }
            return scratch;
        });
        pass.add_product(output_, output_norm_);
    }

  private:
    const int size_, first_;
    const Matrix gate_, output_;
    const float* output_norm_;
    const Activation activation_;
};

}  // namespace

std::unique_ptr<Block> make_layer_input(const Source& source, Pass& pass) {
    return std::make_unique<LayerInput>(source, pass);
}

}  // namespace firstword
