#pragma once

#include "model.h"

namespace firstword {

constexpr int kMostExperts = 1024;

struct Pick {
    int expert;
    float weight;
};

class Router {
  public:
    explicit Router(const Source& source);

    // Gives `active` different experts in ascending order, whatever the logits. It overwrites
    // those.
    void route(float* logits, Pick* picks) const;

    const int count, active;

  private:
    void score(float* logits) const;
    void close_groups(const float* ranks, bool* closed) const;

    const bool sigmoid_, normalizes_;
    const float scale_;
    const int groups_, chosen_groups_;
    const float *selection_bias_, *expert_scales_;
};

}  // namespace firstword
