#include "embedding.h"

#include <numbers>

#include "packing.h"

namespace firstword {

Embedding::Embedding(const Source& source, int layers, Pass& pass)
    : table_(source.matrix(source.flag("tied") ? "head" : "embedding",
                           source.size("vocabulary_size", 1, 1 << 24), pass.hidden_size)),
      scale_(source.real("embedding_scale")),
      input_size_(source.size("layer_input_size", 0, (1 << 24) / layers)) {
    if (!input_size_) return;
    layer_table_ = source.matrix("layer_embedding", table_.rows, layers * input_size_);
    layer_projection_ = source.matrix("layer_projection", layers * input_size_, pass.hidden_size);
    layer_norm_ = source.vector("layer_norm", input_size_);
    pass.make_room(pass.layer_inputs, layer_projection_.rows);
}

void Embedding::run(Pass& pass) const {
    const size_t size = pass.hidden_size;
    pass.make_room(pass.residuals, size);
    pass.pool.for_each(pass.count(), [&](int i) {
        const auto [segment, position, number] = pass.tokens[i];
        if (segment->layers_done == 0) {
            embed(pass.tokens[i], pass.residuals[i]);
        } else {
            std::copy_n(segment->residuals + (position - segment->start) * size, size,
                        pass.residuals[i]);
        }
    });
    if (input_size_) make_layer_inputs(pass);
}

float* Embedding::embed(const Token& token, float* row) const {
    unpack_row(table_, token.id(), row);
    scale_row(row, table_.columns, scale_);
    return row;
}

void Embedding::make_layer_inputs(Pass& pass) const {
    const int width = layer_projection_.rows;
    pass.make_room(pass.layer_inputs, width);
    pass.projector.encode(layer_projection_, pass.count(),
                          [&](int i, float* scratch) { return embed(pass.tokens[i], scratch); });
    pass.projector.multiply({{layer_projection_, pass.layer_inputs}});
    // Dividing the projection by sqrt(hidden) before its norm only makes epsilon weigh more.
    const float epsilon = pass.norm_epsilon * pass.hidden_size;
    pass.pool.for_each(pass.count(), [&](int i) {
        float *inputs = pass.layer_inputs[i], *own = scratch_row(padded(width));
        for (float* layer = inputs; layer < inputs + width; layer += input_size_) {
            normalize(pass.kernels, layer, input_size_, layer_norm_, epsilon, layer);
        }
        unpack_row(layer_table_, pass.tokens[i].id(), own);
        pass.kernels.add_scaled(own, std::sqrt(float(input_size_)), round_up(width, 16), inputs);
        scale_row(inputs, width, 1 / std::numbers::sqrt2_v<float>);
    });
}

}  // namespace firstword
