// The sampling rule of serving/scheduling/sampling.py, without a sort over the vocabulary.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "kernels.h"

namespace firstword {

struct Draw {
    uint64_t key = 0;  // of the noise: made from the seed, the choice and the position
    float temperature = 0, top_p = 1, min_p = 0;
    int top_k = 0;                                   // zero keeps all
    std::vector<std::pair<int, float>> adjustments;  // bias and penalties, added to the logits
    std::vector<int> repeated;                       // tokens that get the repetition penalty
    float repetition_penalty = 1;
    std::vector<uint32_t> mask;  // a bit for each token that may come; empty allows all
    int given = -1;              // a token to score, instead of drawing one
    int top_logprobs = -1;       // negative if no log-probability is wanted at all
};

struct Sample {
    int token = 0;
    float logprob = 0;
    std::vector<std::pair<int, float>> top_logprobs;
};

// `logits` has room for the vocabulary rounded up to 16, and is overwritten.
Sample sample(const Kernels& kernels, float* logits, int vocabulary, const Draw& draw);

}  // namespace firstword
