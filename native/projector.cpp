#include "projector.h"

#include "division.h"

namespace firstword {
namespace {

int row_tasks(const Matrix& matrix) { return divide_up(matrix.panels(), kProductPanels); }

}  // namespace

void Projector::make_room(const Matrix& matrix, int tokens) {
    const size_t group_bytes = input_group_bytes(matrix.format);
    tokens_ = tokens;
    block_tokens_ = block_tokens(std::max(1, tokens), matrix.groups() * group_bytes,
                                 row_tasks(matrix), kernels_.tile_tokens, pool_.size());
    const int blocks = divide_up(tokens, block_tokens_);
    groups_.reshape(blocks, (size_t(matrix.groups()) * block_tokens_ + kInputSlack) * group_bytes);
    scales_.reshape(blocks, block_tokens_);
}

void Projector::multiply(std::initializer_list<Projection> projections) {
    int tasks_a_block = 0;
    for (const Projection& each : projections) tasks_a_block += row_tasks(each.matrix);
    pool_.for_each(divide_up(tokens_, block_tokens_) * tasks_a_block, [&](int task) {
        const int index = task / tasks_a_block, first = index * block_tokens_;
        const Projection* own = projections.begin();
        for (task %= tasks_a_block; task >= row_tasks(own->matrix); ++own) {
            task -= row_tasks(own->matrix);
        }
        const Matrix& matrix = own->matrix;
        const int panel = task * kProductPanels;
        const int output = (own->write >= Write::kSiluGate ? task : panel) * kPanelRows;
        kernels_.multiply({
            .format = matrix.format,
            .weights = matrix.tiles + panel * panel_bytes(matrix.format, matrix.groups()),
            .panels = std::min(kProductPanels, matrix.panels() - panel),
            .groups = matrix.groups(),
            .bias = matrix.bias ? matrix.bias + panel * kPanelRows : nullptr,
            .inputs = block(index),
            .tokens = std::min(block_tokens_, tokens_ - first),
            .write = own->write,
            .outputs = own->outputs[first] + output,
            .output_stride = own->outputs.width(),
        });
    });
}

}  // namespace firstword
