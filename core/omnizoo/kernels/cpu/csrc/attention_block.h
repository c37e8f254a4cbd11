// Self-attention over the paged cache, as a block of the decoder.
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
  bool has_output_gate;  // then `qkv` gives each query head, and after it that head's gate
  AttentionRule rule;
  Index rotation;  // which of the step's

  Widths widths() const {
    const Index width = output.matrix.num_inputs;
    return {qkv.matrix.num_outputs + (has_output_gate ? 3 : 1) * width, width};
  }

  void prepare(Step& step) const { step.plan_attention(heads, rule, cache); }

  void run(Worker& worker, const Step& step) const {
    const Index num_tokens = step.batch.num_tokens, size = heads.head_size, kv_width = heads.num_kv_heads * size;
    const Index width = heads.num_heads * size;
    const Rows attended = step.scratch.from_column(qkv.matrix.num_outputs), gates = attended.from_column(width);
    const Rows values = attended.from_column(-kv_width), keys = values.from_column(-kv_width);
    const Rows queries = has_output_gate ? gates.from_column(width) : step.scratch;
    const CacheLayer pages(cache, heads, rule, step.batch);
    const auto normalize_and_rotate = [&](float* head, const float* norm, Index token) {
      if (norm) write_row(head, size, rms_normed(head, size, norm, branch.norm_eps));
      rotate_head(head, step.rotations[rotation], token);
    };

    step.project(worker, branch, qkv, {step.scratch});
    worker.for_each(num_tokens * heads.num_kv_heads, [&](Index item) {
      const Index token = item / heads.num_kv_heads, kv_head = item % heads.num_kv_heads;
      for (Index head = kv_head * heads.group_size(); head < (kv_head + 1) * heads.group_size(); ++head) {
        if (has_output_gate) {
          std::copy_n(step.scratch[token] + 2 * head * size, size, queries[token] + head * size);
          std::copy_n(step.scratch[token] + (2 * head + 1) * size, size, gates[token] + head * size);
        }
        normalize_and_rotate(queries[token] + head * size, query_norm, token);
      }
      normalize_and_rotate(keys[token] + kv_head * size, key_norm, token);
      pages.write(token, kv_head, keys[token] + kv_head * size, values[token] + kv_head * size);
    });
    step.attention_for(heads, rule, cache)->run(worker, queries, pages, attended);
    if (!has_output_gate) return step.add_product(worker, branch, PlainInput{attended}, output);
    const auto gate = [&](Index token) { return sigmoid_gated(attended[token], gates[token]); };
    step.add_product(worker, branch, gate, output);
  }
};

}  // namespace omnizoo
