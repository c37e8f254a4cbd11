// What the blocks of one decoder step share: the residual stream, working memory, and the plans of attention.
#pragma once

#include <list>

#include "kv_cache.h"
#include "linear.h"

namespace omnizoo {

// A block adds `scale` times a function of the normed stream to the stream.
struct Branch {
  const float* norm;
  float norm_eps;
  float scale;
};

// In floats for each token: what a block keeps between its products, and the longest input of one.
struct Widths {
  Index scratch, inputs;
};

class Step {
 public:
  Step(Index num_threads, Index hidden_size, Widths widths, Index max_rows, const Rotation& rotation,
       const PagedBatch& batch)
      : rotation(rotation),
        batch(batch),
        hidden_size(hidden_size),
        linear(num_threads, max_rows, std::max(hidden_size, widths.inputs)),
        memory(batch.num_tokens * (hidden_size + widths.scratch)),
        stream{memory.data(), hidden_size},
        scratch{stream[batch.num_tokens], widths.scratch},
        num_threads_(num_threads) {}

  // The stream's rows through a norm, as the input of a product.
  auto normed(const float* weight, float eps) const {
    return [this, weight, eps](Index row) { return rms_normed(stream[row], hidden_size, weight, eps); };
  }

  Epilogue add_to_stream(const Branch& branch) const { return {stream, Activation::kNone, stream, branch.scale}; }

  // Blocks of one shape share a plan. Call it before the team starts, since it may throw.
  void plan_attention(const Heads& heads, const KvCache& cache) {
    if (!attention_for(heads, cache)) plans_.emplace_back(num_threads_, heads, cache, batch);
  }

  const Attention* attention_for(const Heads& heads, const KvCache& cache) const {
    for (const Plan& plan : plans_) {
      const bool has_heads = plan.heads.num_heads == heads.num_heads && plan.heads.num_kv_heads == heads.num_kv_heads;
      if (has_heads && plan.heads.head_size == heads.head_size && plan.num_pages == cache.num_pages) {
        return &plan.attention;
      }
    }
    return nullptr;
  }

  const Rotation& rotation;
  const PagedBatch& batch;
  const Index hidden_size;
  const Linear linear;
  const Scratch memory;
  const Rows stream;
  const Rows scratch;

 private:
  struct Plan {
    Plan(Index num_threads, const Heads& heads, const KvCache& cache, const PagedBatch& batch)
        : heads(heads),
          num_pages(cache.num_pages),
          attention(num_threads, heads, checked_spans(batch, cache), /*is_causal=*/true) {}

    Heads heads;
    Index num_pages;
    Attention attention;
  };

  const Index num_threads_;
  std::list<Plan> plans_;
};

}  // namespace omnizoo
