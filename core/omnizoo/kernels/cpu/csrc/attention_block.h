// Causal self-attention over the paged cache, as a block of the decoder.
#pragma once

#include "step.h"

namespace omnizoo {

struct AttentionBlock {
  Branch branch;
  Projection qkv;
  Projection output;
  Heads heads;
  const float* query_norm;  // may be null, like key_norm
  const float* key_norm;
  KvCache cache;

  Widths widths() const { return {qkv.matrix.num_outputs + output.matrix.num_inputs, output.matrix.num_inputs}; }

  void prepare(Step& step) const { step.plan_attention(heads, cache); }

  void run(Worker& worker, const Step& step) const {
    const Index num_tokens = step.batch.num_tokens, size = heads.head_size, kv_width = heads.num_kv_heads * size;
    const Rows queries = step.scratch, keys = queries.from_column(heads.num_heads * size);
    const Rows values = keys.from_column(kv_width), attended = values.from_column(kv_width);
    const CacheLayer pages(cache, heads, step.batch);
    const auto normalize_and_rotate = [&](float* head, const float* norm, Index token) {
      if (norm) write_row(head, size, rms_normed(head, size, norm, branch.norm_eps));
      rotate_head(head, step.rotation, token);
    };

    step.linear.run(worker, num_tokens, step.normed(branch.norm, branch.norm_eps), qkv, {step.scratch});
    worker.for_each(num_tokens * heads.num_kv_heads, [&](Index item) {
      const Index token = item / heads.num_kv_heads, kv_head = item % heads.num_kv_heads;
      for (Index head = kv_head * heads.group_size(); head < (kv_head + 1) * heads.group_size(); ++head) {
        normalize_and_rotate(queries[token] + head * size, query_norm, token);
      }
      normalize_and_rotate(keys[token] + kv_head * size, key_norm, token);
      pages.write(token, kv_head, keys[token] + kv_head * size, values[token] + kv_head * size);
    });
    step.attention_for(heads, cache)->run(worker, queries, pages, attended);
    step.linear.run(worker, num_tokens, PlainInput{attended}, output, step.add_to_stream(branch));
  }
};

}  // namespace omnizoo
