#include "pass.h"

namespace firstword {
namespace {

// In the stacks of keys and values, a head's input for a token is number head * tokens + token.
class LatentAttention : public Block {
  public:
    LatentAttention(const Source& source, Pass& pass)
        : heads_(pass.attention.add_layer(source)),
          latent_size_(source.size("latent_size", 1, heads_.head_size)),
          rotated_size_(heads_.head_size - latent_size_),
          plain_size_(source.size("plain_size", 1, 1 << 12)),
          value_size_(source.size("value_size", 1, 1 << 12)),
          epsilon_(source.real("latent_epsilon")) {
        require(heads_.kv_heads == 1, "latent attention has one KV head");
        const int hidden = pass.hidden_size, rank = source.size("query_rank", 0);
        const Stack each_head = {heads_.heads, true};
        norm_ = source.vector("attention_norm", hidden);
        if (rank) query_down_ = source.matrix("query_down", rank, hidden);
        query_down_norm_ = source.vector("query_down_norm", rank, rank > 0);
        query_ = source.matrix("query", heads_.heads * (rotated_size_ + plain_size_),
                               rank ? rank : hidden);
        latent_ = source.matrix("latent", heads_.head_size, hidden);
        latent_norm_ = source.vector("latent_norm", latent_size_);
        keys_ = source.matrix("head_keys", latent_size_, plain_size_, each_head);
        values_ = source.matrix("head_values", value_size_, latent_size_, each_head);
        output_ = source.matrix("attention_output", hidden, heads_.heads * value_size_);
        require_same_inputs(latent_, rank ? query_down_ : query_);
    }

    void run(Pass& pass) const override {
        Rows<float>&queries = pass.work[0], &latents = pass.work[1], &absorbed = pass.work[2];
        project(pass, queries, latents);
        absorb_keys(pass, queries, absorbed);
        const HeadRows cached = {latents[0], latents.width(), 0};
        pass.attention.store(heads_, pass.tokens,
                             {absorbed[0], absorbed.width(), pass.count() * absorbed.width()},
                             cached, cached);
        pass.note_kv_stored();
        pass.attention.attend(heads_, pass.tokens);
        add_values(pass, absorbed);
    }

  private:
    void project(Pass& pass, Rows<float>& queries, Rows<float>& latents) const {
        Rows<float>& narrow = pass.work[3];
        pass.make_room(queries, query_.rows);
        pass.make_room(latents, latent_.rows);
        pass.encode_normalized(latent_, norm_);
        if (query_down_.rows) {
            pass.make_room(narrow, query_down_.rows);
            pass.projector.multiply({{query_down_, narrow}, {latent_, latents}});
            pass.projector.encode(query_, pass.count(), [&](int token, float* scratch) {
                normalize(pass.kernels, narrow[token], query_.columns, query_down_norm_, epsilon_,
                          scratch);
                return scratch;
            });
            pass.projector.multiply({{query_, queries}});
        } else {
            pass.projector.multiply({{query_, queries}, {latent_, latents}});
        }
        pass.pool.for_each(pass.count(), [&](int token) {
            float* latent = latents[token] + rotated_size_;
            normalize(pass.kernels, latent, latent_size_, latent_norm_, epsilon_, latent);
        });
    }

    void absorb_keys(Pass& pass, const Rows<float>& queries, Rows<float>& absorbed) const {
        const int tokens = pass.count();
        absorbed.reshape(heads_.heads * tokens, padded(heads_.head_size));
        pass.projector.encode(keys_, shares(tokens), [&](int input, float* scratch) {
            const float* head =
                queries[input % tokens] + input / tokens * (rotated_size_ + plain_size_);
            std::copy_n(head, rotated_size_, absorbed[input]);
            std::copy_n(head + rotated_size_, plain_size_, scratch);
            return scratch;
        });
        pass.projector.multiply({{keys_, absorbed, Write::kStore, {}, rotated_size_}});
    }

    void add_values(Pass& pass, Rows<float>& values) const {
        const int tokens = pass.count();
        values.reshape(heads_.heads * tokens, padded(value_size_));
        pass.projector.encode(values_, shares(tokens), [&](int input, float* scratch) {
            const float* mix = pass.attention.result(heads_, input % tokens, input / tokens);
            std::copy_n(mix + rotated_size_, latent_size_, scratch);
            return scratch;
        });
        pass.projector.multiply({{values_, values}});
        pass.projector.encode(output_, tokens, [&](int token, float* scratch) {
            for (int head = 0; head < heads_.heads; ++head) {
                std::copy_n(values[head * tokens + token], value_size_,
                            scratch + head * value_size_);
            }
            return scratch;
        });
        pass.add_product(output_, nullptr);
    }

    std::vector<Share> shares(int tokens) const {
        std::vector<Share> each_head;
        for (int head = 0; head < heads_.heads; ++head) each_head.push_back({head, tokens});
        return each_head;
    }

    const Heads heads_;
    const int latent_size_, rotated_size_, plain_size_, value_size_;
    const float epsilon_;
    const float *norm_, *query_down_norm_, *latent_norm_;
    Matrix query_down_, query_, latent_, keys_, values_, output_;
};

}  // namespace

std::unique_ptr<Block> make_latent_attention(const Source& source, Pass& pass) {
    return std::make_unique<LatentAttention>(source, pass);
}

}  // namespace firstword
