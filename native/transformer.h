#pragma once

#include <atomic>
#include <span>

#include "attention.h"
#include "projector.h"
#include "sampler.h"

namespace firstword {

struct Step {
    std::span<const Segment> segments;
    std::span<const Draw> draws;                   // one for each output of each segment
    const std::atomic<bool>* interrupt = nullptr;  // optional: ends the step between two layers
    float* logits = nullptr;                       // optional: receives [output][vocabulary]
    // Optional, for a step of one segment. With it, an interrupted step is paused and not
    // abandoned: it does a layer at least, and leaves [token][hidden_size] here.
    float* residuals = nullptr;
};

struct Outcome {
    int layers_done;              // all of them, unless it was interrupted
    std::vector<Sample> samples;  // only if it was not
};

// The forward pass of every architecture. It runs one step at a time.
class Transformer {
  public:
    Transformer(Model model, std::span<std::byte> kv_pool, const Kernels& kernels,
                ThreadPool& pool);

    const Model& model() const { return model_; }

    // Throws std::invalid_argument for a malformed step.
    Outcome run(const Step& step);

  private:
    void check(const Step& step) const;
    void begin(std::span<const Segment> segments);
    int run_layers(const Step& step);
    void run_layer(int index);
    void encode_normalized(const Matrix& matrix, const float* gains, int first, int count);
    void add_to_residual(const Matrix& matrix, const float* gains);
    void keep_outputs();
    std::vector<Sample> sample_outputs(const Step& step);

    const Model model_;
    const size_t pages_;
    const Kernels& kernels_;
    ThreadPool& pool_;
    Projector projector_;
    Attention attention_;

    // In the order in which they join the pass, so that a layer's tokens are the first `tokens_`.
    std::vector<const Segment*> segments_;
    int tokens_ = 0;
    // Each keeps one width for life, so the padding that no one writes to stays zero.
    Rows<float> residual_, change_, query_keys_, values_, gated_, logits_;
};

}  // namespace firstword
