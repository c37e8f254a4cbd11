// One step of a whole decoder, run by one team.
#pragma once

#include "kv_cache.h"
#include "linear.h"

namespace omnizoo {

struct LayerWeights {
  const float* attention_norm;
  Projection qkv;
  Projection output;
  const float* mlp_norm;
  Projection gate_up;
  Projection down;
  const float* query_norm;  // may be null, like key_norm
  const float* key_norm;
};

struct DecoderWeights {
  const LayerWeights* layers;
  Index num_layers;
  const float* final_norm;
  Projection head;
  Heads heads;
  Index max_mlp_size;
  Activation activation;
  float norm_eps;
  float branch_scale;
};

struct DecoderOutputs {
  const int32_t* rows;
  Index num_rows;
  Rows hidden_states;
  Rows logits;
};

// The input of a layer that takes its rows through an RMS norm.
struct NormedInput {
  Rows rows;
  Index width;
  const float* weight;
  float eps;

  auto operator()(Index row) const { return rms_normed(rows[row], width, weight, eps); }
};

class DecoderStep {
 public:
  DecoderStep(Index num_threads, const DecoderWeights& weights, const Rotation& rotation, const PagedBatch& batch,
              const KvCache& cache, const DecoderOutputs& outputs)
      : weights_(weights),
        rotation_(rotation),
        batch_(batch),
        cache_(cache),
        outputs_(outputs),
        hidden_size_(weights.head.matrix.num_inputs),
        query_width_(weights.heads.num_heads * weights.heads.head_size),
        kv_width_(weights.heads.num_kv_heads * weights.heads.head_size),
        branch_width_(std::max(2 * query_width_ + 2 * kv_width_, 2 * weights.max_mlp_size)),
        attention_(num_threads, weights.heads, checked_spans(batch, cache), /*is_causal=*/true),
        linear_(num_threads, std::max(batch.num_tokens, outputs.num_rows),
                std::max({hidden_size_, query_width_, weights.max_mlp_size})),
        memory_(batch.num_tokens * (hidden_size_ + branch_width_)),
        stream_{memory_.data(), hidden_size_},
        branch_{stream_[batch.num_tokens], branch_width_} {
    require(all_below(outputs.rows, outputs.num_rows, batch.num_tokens), "output_rows must name rows being fed");
  }

  void run(Worker& worker, Rows embeddings) const {
    worker.for_each(batch_.num_tokens, [&](Index token) {
      write_row(stream_[token], hidden_size_, values_of(embeddings[token]));
    });
    for (Index layer = 0; layer < weights_.num_layers; ++layer) {
      add_attention(worker, weights_.layers[layer], CacheLayer(cache_, layer, weights_.heads, batch_));
      add_mlp(worker, weights_.layers[layer]);
    }
    worker.for_each(outputs_.num_rows, [&](Index row) {
      write_row(outputs_.hidden_states[row], hidden_size_, normed(weights_.final_norm)(outputs_.rows[row]));
    });
    linear_.run(worker, outputs_.num_rows, PlainInput{outputs_.hidden_states}, weights_.head, {outputs_.logits});
  }

 private:
  NormedInput normed(const float* weight) const { return {stream_, hidden_size_, weight, weights_.norm_eps}; }
  Epilogue add_to_stream() const { return {stream_, Activation::kNone, stream_, weights_.branch_scale}; }

  void normalize_and_rotate(float* head, const float* norm, Index token) const {
    const Index size = weights_.heads.head_size;
    if (norm) write_row(head, size, rms_normed(head, size, norm, weights_.norm_eps));
    rotate_head(head, rotation_, token);
  }

  void add_attention(Worker& worker, const LayerWeights& layer, const CacheLayer& cache) const {
    const Heads& heads = weights_.heads;
    const Rows queries = branch_, keys = queries.from_column(query_width_), values = keys.from_column(kv_width_);
    const Rows attended = values.from_column(kv_width_);

    linear_.run(worker, batch_.num_tokens, normed(layer.attention_norm), layer.qkv, {branch_});
    worker.for_each(batch_.num_tokens * heads.num_kv_heads, [&](Index item) {
      const Index token = item / heads.num_kv_heads, kv_head = item % heads.num_kv_heads;
      for (Index head = kv_head * heads.group_size(); head < (kv_head + 1) * heads.group_size(); ++head) {
        normalize_and_rotate(queries[token] + head * heads.head_size, layer.query_norm, token);
      }
      float* key = keys[token] + kv_head * heads.head_size;
      normalize_and_rotate(key, layer.key_norm, token);
      cache.write(token, kv_head, key, values[token] + kv_head * heads.head_size);
    });
    attention_.run(worker, queries, cache, attended);
    linear_.run(worker, batch_.num_tokens, PlainInput{attended}, layer.output, add_to_stream());
  }

  void add_mlp(Worker& worker, const LayerWeights& layer) const {
    const Index mlp_size = layer.down.matrix.num_inputs;
    const auto gate = [&](Index token) { return gated(branch_[token], mlp_size, weights_.activation); };
    linear_.run(worker, batch_.num_tokens, normed(layer.mlp_norm), layer.gate_up, {branch_});
    linear_.run(worker, batch_.num_tokens, gate, layer.down, add_to_stream());
  }

  const DecoderWeights& weights_;
  const Rotation& rotation_;
  const PagedBatch& batch_;
  const KvCache& cache_;
  const DecoderOutputs& outputs_;
  const Index hidden_size_, query_width_, kv_width_, branch_width_;
  const Attention attention_;
  const Linear linear_;
  const Scratch memory_;
  const Rows stream_;  // the residual stream
  const Rows branch_;  // what attention or the MLP is working on
};

}  // namespace omnizoo
