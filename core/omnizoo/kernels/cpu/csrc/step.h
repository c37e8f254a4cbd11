// What the blocks of one decoder step share: the residual stream, working memory, and their plans.
#pragma once

#include <list>

#include "delta_rule.h"
#include "kv_cache.h"
#include "mixture.h"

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

  // Blocks of one shape share a plan. Make it before the team starts, since that may throw.
  void plan_attention(const Heads& heads, const KvCache& cache) {
    if (!attention_for(heads, cache)) attentions_.emplace_back(num_threads_, heads, cache, batch);
  }

  const Attention* attention_for(const Heads& heads, const KvCache& cache) const {
    const AttentionPlan* plan = fitting(attentions_, heads, cache);
    return plan ? &plan->attention : nullptr;
  }

  void plan_recurrence(const DeltaRule& rule, const StateSlots& states) {
    if (!recurrence_for(rule, states)) recurrences_.emplace_back(num_threads_, rule, batch, states);
  }

  const Recurrence* recurrence_for(const DeltaRule& rule, const StateSlots& states) const {
    return fitting(recurrences_, rule, states);
  }

  void plan_mixture(const Experts& experts) {
    if (Mixture* mixture = fitting(mixtures_, experts)) return mixture->add_layer(experts);
    mixtures_.emplace_back(num_threads_, batch.num_tokens, experts);
  }

  const Mixture* mixture_for(const Experts& experts) const { return fitting(mixtures_, experts); }

  const Rotation& rotation;
  const PagedBatch& batch;
  const Index hidden_size;
  const Linear linear;
  const Scratch memory;
  const Rows stream;
  const Rows scratch;

 private:
  struct AttentionPlan {
    AttentionPlan(Index num_threads, const Heads& heads, const KvCache& cache, const PagedBatch& batch)
        : heads(heads),
          num_pages(cache.num_pages),
          attention(num_threads, heads, checked_spans(batch, cache), /*is_causal=*/true) {}

    bool fits(const Heads& other, const KvCache& cache) const {
      const bool has_heads = heads.num_heads == other.num_heads && heads.num_kv_heads == other.num_kv_heads;
      return has_heads && heads.head_size == other.head_size && num_pages == cache.num_pages;
    }

    Heads heads;
    Index num_pages;
    Attention attention;
  };

  template <class Plans, class... Shape>
  static auto fitting(Plans& plans, const Shape&... shape) -> decltype(&plans.front()) {
    for (auto& plan : plans) {
      if (plan.fits(shape...)) return &plan;
    }
    return nullptr;
  }

  const Index num_threads_;
  std::list<AttentionPlan> attentions_;
  std::list<Recurrence> recurrences_;
  std::list<Mixture> mixtures_;
};

}  // namespace omnizoo
