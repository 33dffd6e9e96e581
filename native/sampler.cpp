#include "sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <span>

namespace firstword {
namespace {

using Scores = std::span<float>;  // padded with minus infinity
using Ranked = std::pair<int, float>;

constexpr float kLeastTemperature = 1e-6f;  // sampling is greedy below this temperature
constexpr int kNoiseBits = 32;

// SplitMix64's output function.
uint32_t noise(uint64_t key, int token) {
    uint64_t x = key + (token + uint64_t{1}) * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return static_cast<uint32_t>((x ^ x >> 31) >> 32);
}

double gumbel(uint32_t noise) { return -std::log(-std::log(std::ldexp(noise + 0.5, -kNoiseBits))); }

// An upper bound that rules out nearly all tokens without a logarithm: noise with k - 1 leading
// ones has u < 1 - 2^-k, and so -ln(-ln u) < k ln 2.
float gumbel_bound(uint32_t noise) {
    return static_cast<float>(std::countl_one(noise) + 1) * std::numbers::ln2_v<float> + 0.01f;
}

// The best first; the lower token first among equals.
std::vector<Ranked> top_k(Scores scores, size_t count) {
    const auto better = [](const Ranked& a, const Ranked& b) {
        return a.second > b.second || (a.second == b.second && a.first < b.first);
    };
    std::vector<Ranked> heap;
    for (size_t token = 0; count > 0 && token < scores.size(); ++token) {
        if (heap.size() == count) {
            if (!(scores[token] > heap.front().second)) continue;
            std::ranges::pop_heap(heap, better);
            heap.pop_back();
        }
        heap.emplace_back(token, scores[token]);
        std::ranges::push_heap(heap, better);
    }
    std::ranges::sort_heap(heap, better);
    return heap;
}

void adjust(Scores scores, const Draw& draw) {
    for (const auto& [token, change] : draw.adjustments) scores[token] += change;
    for (int token : draw.repeated) {
        float& score = scores[token];
        score = score > 0 ? score / draw.repetition_penalty : score * draw.repetition_penalty;
    }
    for (size_t token = 0; !draw.mask.empty() && token < scores.size(); ++token) {
        if (!(draw.mask[token / 32] >> token % 32 & 1)) scores[token] = -INFINITY;
    }
}

// argmax((score - top) / temperature + gumbel) over the tokens that score above `floor`.
int gumbel_max(Scores scores, int greedy, float floor, float inverse_temperature, uint64_t key) {
    const float top = scores[greedy];
    int winner = greedy;
    double best = gumbel(noise(key, greedy));
    for (int token = 0; token < std::ssize(scores); ++token) {
        const float shifted = (scores[token] - top) * inverse_temperature;
        const uint32_t bits = noise(key, token);
        if (shifted + gumbel_bound(bits) <= best || !(scores[token] > floor)) continue;
        if (const double result = shifted + gumbel(bits); result > best) {
            best = result;
            winner = token;
        }
    }
    return winner;
}

int choose(const Kernels& kernels, Scores scores, const Draw& draw) {
    const float top = kernels.largest(scores.data(), scores.size());
    const int greedy = std::ranges::find(scores, top) - scores.begin();
    if (!std::isfinite(top) || greedy == std::ssize(scores)) return 0;
    if (draw.temperature < kLeastTemperature) return greedy;

    const float inverse_temperature = 1 / draw.temperature;
    const auto just_under = [](float score) { return std::nextafter(score, -INFINITY); };
    const auto mass_above = [&](float floor) {
        return kernels.mass_above(scores.data(), scores.size(), floor, top, inverse_temperature);
    };
    float floor = -INFINITY;
    if (draw.top_k > 0) floor = just_under(top_k(scores, draw.top_k).back().second);
    const float nucleus = draw.top_p < 1 ? draw.top_p * mass_above(floor) : INFINITY;
    if (draw.min_p > 0) {
        floor = std::max(floor, just_under(top + std::log(draw.min_p) * draw.temperature));
    }
    // Top-p by rejection: a winner outside the nucleus rules out itself and every lower score, and
    // Gumbel-max runs again with the same noise.
    while (true) {
        const int winner = gumbel_max(scores, greedy, floor, inverse_temperature, draw.key);
        floor = scores[winner];
        if (draw.top_p >= 1 || floor == top || mass_above(floor) < nucleus) return winner;
    }
}

}  // namespace

Sample sample(const Kernels& kernels, float* logits, int vocabulary, const Draw& draw) {
    const Scores scores(logits, round_up(vocabulary, 16));
    std::fill(scores.begin() + vocabulary, scores.end(), -INFINITY);
    const std::vector<float> own(logits, logits + (draw.top_logprobs < 0 ? 0 : scores.size()));

    Sample result;
    if (!own.empty()) result.top_logprobs = top_k(scores.first(vocabulary), draw.top_logprobs);
    adjust(scores.first(vocabulary), draw);
    result.token = draw.given >= 0 ? draw.given : choose(kernels, scores, draw);
    if (own.empty()) return result;

    const float top = kernels.largest(own.data(), own.size());
    const float log_total = std::log(kernels.mass_above(own.data(), own.size(), -INFINITY, top, 1));
    result.logprob = own[result.token] - top - log_total;
    for (auto& [token, logprob] : result.top_logprobs) logprob = logprob - top - log_total;
    return result;
}

}  // namespace firstword
