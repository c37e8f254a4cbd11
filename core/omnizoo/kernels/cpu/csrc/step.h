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
  const float* post_norm;  // of the function's result; may be null
  const float* norm_bias = nullptr;  // with one, `norm` is a layer norm
};

// In floats for each token: what a block keeps between its products, and the longest input of one.
struct Widths {
  Index scratch, inputs;
};

class Step {
 public:
  Step(Index num_threads, Index hidden_size, Widths widths, Index max_rows, const Rotation* rotations,
       const PagedBatch& batch)
      : rotations(rotations),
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

  // Begins a branch with a product of the normed stream.
  void project(Worker& worker, const Branch& branch, const Projection& projection, const Epilogue& epilogue) const {
    const Index num_tokens = batch.num_tokens;
    if (!branch.norm_bias) {
      return linear.run(worker, num_tokens, normed(branch.norm, branch.norm_eps), projection, epilogue);
    }
    const auto centred = [&](Index row) {
      return layer_normed(stream[row], hidden_size, branch.norm, branch.norm_bias, branch.norm_eps);
    };
    linear.run(worker, num_tokens, centred, projection, epilogue);
  }

  // Ends a branch with a product. Its results may replace its inputs in `scratch`, since a row is staged first.
  // That does not hold for a stack, which decoder.py therefore refuses here.
  template <class Input>
  void add_product(Worker& worker, const Branch& branch, Input input, const Projection& projection) const {
    const Epilogue to_stream{stream, Activation::kNone, stream, branch.scale};
    linear.run(worker, batch.num_tokens, input, projection, branch.post_norm ? Epilogue{scratch} : to_stream);
    if (branch.post_norm) add_scratch(worker, branch);
  }

  // Ends a branch whose results lie at the front of `scratch`.
  void add_scratch(Worker& worker, const Branch& branch) const {
    worker.for_each(batch.num_tokens, [&](Index token) {
      float* y = scratch[token];
      if (branch.post_norm) write_row(y, hidden_size, rms_normed(y, hidden_size, branch.post_norm, branch.norm_eps));
      write_row(stream[token], hidden_size, added(stream[token], scaled(y, branch.scale)));
    });
  }

  // Blocks of one shape share a plan. Make it before the team starts, since that may throw.
  void plan_attention(const Heads& heads, const AttentionRule& rule, const KvCache& cache) {
    if (!attention_for(heads, rule, cache)) attentions_.emplace_back(num_threads_, heads, rule, cache, batch);
  }

  const Attention* attention_for(const Heads& heads, const AttentionRule& rule, const KvCache& cache) const {
    const AttentionPlan* plan = fitting(attentions_, heads, rule, cache);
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

  const Rotation* const rotations;
  const PagedBatch& batch;
  const Index hidden_size;
  const Linear linear;
  const Scratch memory;
  const Rows stream;
  const Rows scratch;

 private:
  struct AttentionPlan {
    AttentionPlan(Index num_threads, const Heads& heads, const AttentionRule& rule, const KvCache& cache,
                  const PagedBatch& batch)
        : heads(heads),
          rule(rule),
          num_pages(cache.num_pages),
          attention(plan_over_cache(num_threads, heads, rule, batch, cache)) {}

    bool fits(const Heads& other, const AttentionRule& other_rule, const KvCache& cache) const {
      const bool has_heads = heads.num_heads == other.num_heads && heads.num_kv_heads == other.num_kv_heads;
      return has_heads && heads.head_size == other.head_size && rule == other_rule && num_pages == cache.num_pages;
    }

    Heads heads;
    AttentionRule rule;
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
