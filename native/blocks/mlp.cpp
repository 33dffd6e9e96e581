#include "blocks/gated.h"

namespace firstword {
namespace {

class Mlp : public Block {
  public:
    Mlp(const Source& source, int hidden)
        : norm_(source.vector("mlp_norm", hidden)),
          gated_(source, "", source.size("size"), hidden),
          output_norm_(source.vector("mlp_output_norm", hidden, source.flag("output_norm"))) {}

    void run(Pass& pass) const override {
        gated_.encode_activations(pass, norm_);
        pass.add_product(gated_.down, output_norm_);
    }

  private:
    const float* norm_;
    const Gated gated_;
    const float* output_norm_;
};

}  // namespace

std::unique_ptr<Block> make_mlp(const Source& source, Pass& pass) {
    return std::make_unique<Mlp>(source, pass.hidden_size);
}

}  // namespace firstword
