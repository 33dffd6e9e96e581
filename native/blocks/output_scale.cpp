#include "pass.h"

namespace firstword {
namespace {

class OutputScale : public Block {
  public:
    explicit OutputScale(const Source& source) : scale_(*source.vector("output_scale", 1)) {}

    void run(Pass& pass) const override {
        pass.pool.for_each(pass.count(), [&](int token) {
            scale_row(pass.residuals[token], pass.hidden_size, scale_);
        });
    }

  private:
    const float scale_;
};

}  // namespace

std::unique_ptr<Block> make_output_scale(const Source& source, Pass&) {
    return std::make_unique<OutputScale>(source);
}

}  // namespace firstword
