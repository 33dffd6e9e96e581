#include "blocks/router.h"

#include <algorithm>
#include <cmath>

namespace firstword {
namespace {

// Closes the first of the best that are open, and returns it. Sorting would not be safe with NaN.
int take_best(const float* ranks, bool* closed, int count) {
    int best = std::find(closed, closed + count, false) - closed;
    for (int i = best + 1; i < count; ++i) best = ranks[i] > ranks[best] && !closed[i] ? i : best;
    closed[best] = true;
    return best;
}

}  // namespace

Router::Router(const Source& source)
    : count(source.size("count", 1, kMostExperts)),
      active(source.size("active", 1, count)),
      sigmoid_(source.flag("router.scoring.sigmoid")),
      normalizes_(source.flag("router.normalizes")),
      scale_(source.real("router.scale")),
      groups_(source.size("router.groups", 1, count)),
      chosen_groups_(source.size("router.chosen_groups", 1, groups_)),
      selection_bias_(source.vector("selection_bias", count, source.flag("router.selection_bias"))),
      expert_scales_(source.vector("expert_scales", count, source.flag("router.expert_scales"))) {
    require(count % groups_ == 0 && count / groups_ * chosen_groups_ >= active,
            "the groups do not suit the experts");
}

void Router::score(float* logits) const {
    if (sigmoid_) {
        for (int i = 0; i < count; ++i) logits[i] = 1 / (1 + std::exp(-logits[i]));
        return;
    }
    const float top = *std::max_element(logits, logits + count);
    float total = 0;
    for (int i = 0; i < count; ++i) total += logits[i] = std::exp(logits[i] - top);
    for (int i = 0; i < count; ++i) logits[i] /= total;
}

void Router::close_groups(const float* ranks, bool* closed) const {
    const int size = count / groups_;
    float group_ranks[kMostExperts] = {};
    for (int first = 0; first < count; first += size) {
        for (int i = 0; i < std::min(2, size); ++i) {
            group_ranks[first / size] +=
                ranks[first + take_best(ranks + first, closed + first, size)];
        }
    }
    bool chosen[kMostExperts] = {};
    for (int i = 0; i < chosen_groups_; ++i) take_best(group_ranks, chosen, groups_);
    for (int i = 0; i < count; ++i) closed[i] = !chosen[i / size];
}

void Router::route(float* scores, Pick* picks) const {
    score(scores);
    float ranks[kMostExperts];
    bool closed[kMostExperts] = {};
    for (int i = 0; i < count; ++i)
        ranks[i] = scores[i] + (selection_bias_ ? selection_bias_[i] : 0);
    if (chosen_groups_ < groups_) close_groups(ranks, closed);
    float total = 1e-20f;
    for (int i = 0; i < active; ++i) {
        picks[i].expert = take_best(ranks, closed, count);
        total += scores[picks[i].expert];
    }
    std::sort(picks, picks + active, [](Pick a, Pick b) { return a.expert < b.expert; });
    const float scale = normalizes_ ? scale_ / total : scale_;
    for (auto& [expert, weight] : std::span(picks, active)) {
        weight = scores[expert] * scale * (expert_scales_ ? expert_scales_[expert] : 1);
    }
}

}  // namespace firstword
