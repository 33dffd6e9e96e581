#include "projector.h"

#include "division.h"

namespace firstword {
namespace {

int row_tasks(const Matrix& matrix) { return divide_up(matrix.panels(), kProductPanels); }

template <class Group>
void copy_input(const Inputs& from, int source, const Inputs& to, int destination, int groups) {
    for (int group = 0; group < groups; ++group) {
        *to.at<Group>(group, destination) = *from.at<Group>(group, source);
    }
    to.scales[destination] = from.scales[source];
}

}  // namespace

void Projector::divide(const Matrix& stack, std::span<const Share> shares) {
    const size_t group_bytes = input_group_bytes(stack.format);
    const size_t input_bytes = stack.groups() * group_bytes;
    runs_.clear();
    run_of_.clear();
    size_t bytes = 0;
    for (const auto [matrix, inputs] : shares) {
        const int most =
            block_tokens(std::max(1, inputs), input_bytes, row_tasks(stack) * shares.size(),
                         kernels_.tile_tokens, pool_.size());
        for (int left = inputs; left > 0; left -= most) {
            const Run run = {matrix, int(run_of_.size()), std::min(most, left), bytes};
            run_of_.insert(run_of_.end(), run.count, runs_.size());
            runs_.push_back(run);
            bytes += run.count * input_bytes;
        }
    }
    groups_.reshape(1, bytes + kInputSlack * group_bytes);
    scales_.reshape(run_of_.size() + kInputSlack, 1);
}

void Projector::gather(const Matrix& stack, std::span<const Share> shares, const Projector& from,
                       const int* sources) {
    divide(stack, shares);
    const auto copy = stack.format == Format::kF32      ? copy_input<F32Group>
                      : stack.format == Format::kQ8Rows ? copy_input<RowGroup>
                                                        : copy_input<ByteGroup>;
    pool_.for_each(run_of_.size(), [&](int input) {
        const Run &theirs = from.runs_[from.run_of_[sources[input]]], &own = runs_[run_of_[input]];
        copy(from.inputs_of(theirs), sources[input] - theirs.first, inputs_of(own),
             input - own.first, stack.groups());
    });
}

void Projector::multiply(std::initializer_list<Projection> projections) {
    int tasks_a_run = 0;
    for (const Projection& each : projections) tasks_a_run += row_tasks(each.matrix);
    pool_.for_each(runs_.size() * tasks_a_run, [&](int task) {
        const Run& run = runs_[task / tasks_a_run];
        const Projection* own = projections.begin();
        for (task %= tasks_a_run; task >= row_tasks(own->matrix); ++own) {
            task -= row_tasks(own->matrix);
        }
        const Matrix matrix = own->matrix[run.matrix];
        const int panel = task * kProductPanels;
        const int output = (own->write == Write::kGate ? task : panel) * kPanelRows;
        kernels_.multiply({
            .format = matrix.format,
            .weights = matrix.tiles + panel * panel_bytes(matrix.format, matrix.groups()),
            .panels = std::min(kProductPanels, matrix.panels() - panel),
            .groups = matrix.groups(),
            .bias = matrix.bias ? matrix.bias + panel * kPanelRows : nullptr,
            .inputs = inputs_of(run),
            .tokens = run.count,
            .write = own->write,
            .outputs = own->outputs[run.first] + own->first_column + output,
            .output_stride = own->outputs.width(),
            .activation = own->activation,
        });
    });
}

}  // namespace firstword
