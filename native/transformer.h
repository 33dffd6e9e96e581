#pragma once

#include <atomic>
#include <optional>
#include <span>

#include "attention.h"
#include "projector.h"
#include "sampler.h"

namespace firstword {

struct Step {
    std::span<const Segment> segments;
    std::span<const Draw> draws;                 // one for each output of each segment
    const std::atomic<bool>* abandon = nullptr;  // optional interrupt, checked between layers
    float* logits = nullptr;                     // optional: receives [output][vocabulary]
};

// The forward pass of every architecture. It runs one step at a time.
class Transformer {
  public:
    Transformer(Model model, std::span<std::byte> kv_pool, const Kernels& kernels,
                ThreadPool& pool);

    const Model& model() const { return model_; }
    Projector& projector() { return projector_; }

    // Gives nothing if the step was abandoned. Throws std::invalid_argument for a malformed step.
    std::optional<std::vector<Sample>> run(const Step& step);

  private:
    void check(const Step& step) const;
    void embed(std::span<const Segment> segments);
    bool run_layers(const Step& step);
    void encode_normalized(const Matrix& matrix, const float* gains, int first, int count);
    void add_to_residual(const Matrix& matrix, const float* gains);
    void keep_outputs(std::span<const Segment> segments);
    void feed_forward(const Layer& layer);
    std::vector<Sample> sample_outputs(const Step& step);

    const Model model_;
    const size_t pages_;
    const Kernels& kernels_;
    ThreadPool& pool_;
    Projector projector_;
    Attention attention_;

    int tokens_ = 0;
    // Each keeps one width for life, so the padding that no one writes to stays zero.
    Rows<float> residual_, hidden_, query_keys_, values_, attended_, gated_, logits_;
};

}  // namespace firstword
