// Attention to keys and values that were cached before the step, as a block of the decoder.
#pragma once

#include "step.h"

namespace omnizoo {

struct CrossAttentionBlock {
  Branch branch;
  Projection query;
  Projection output;
  Heads heads;
  KvCache cache;
  AttentionRule rule;

  Widths widths() const { return {2 * output.matrix.num_inputs, output.matrix.num_inputs}; }

  void prepare(Step& step) const { step.plan_attention(heads, rule, cache); }

  void run(Worker& worker, const Step& step) const {
    const Rows queries = step.scratch, attended = queries.from_column(query.matrix.num_outputs);
    step.project(worker, branch, query, {queries});
    step.attention_for(heads, rule, cache)->run(worker, queries, CacheLayer(cache, heads, rule, step.batch), attended);
    step.add_product(worker, branch, PlainInput{attended}, output);
  }
};

}  // namespace omnizoo
