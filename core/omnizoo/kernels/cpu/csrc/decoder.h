// One step of a whole decoder, run by one team: a list of blocks, and then the head.
#pragma once

#include "attention_block.h"
#include "cross_attention_block.h"
#include "delta_net_block.h"
#include "experts_block.h"
#include "mlp_block.h"

namespace omnizoo {

struct Block {
  // Numbered as in decoder.py.
  enum Kind : Index { kAttention, kGatedMlp, kDeltaNet, kExperts, kPlainMlp, kCrossAttention } kind;
  const void* block;

  bool mixes_tokens() const { return kind == kAttention || kind == kDeltaNet || kind == kCrossAttention; }
};

struct Blocks {
  const Block *begin, *end;

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Block* each = begin; each < end; ++each) {
      switch (each->kind) {
        case Block::kAttention: visit(*static_cast<const AttentionBlock*>(each->block)); break;
        case Block::kGatedMlp: visit(*static_cast<const GatedMlpBlock*>(each->block)); break;
        case Block::kDeltaNet: visit(*static_cast<const DeltaNetBlock*>(each->block)); break;
        case Block::kExperts: visit(*static_cast<const ExpertsBlock*>(each->block)); break;
        case Block::kPlainMlp: visit(*static_cast<const PlainMlpBlock*>(each->block)); break;
        case Block::kCrossAttention: visit(*static_cast<const CrossAttentionBlock*>(each->block)); break;
      }
    }
  }
};

struct Decoder {
  const Block* blocks;
  Index num_blocks;
  const float* final_norm;
  float norm_eps;
  Projection head;
  const float* final_norm_bias = nullptr;  // with one, it is a layer norm
  Index max_columns = 0;                   // of any matrix, where that is more than its inputs
};

struct DecoderOutputs {
  const int32_t* rows;
  Index num_rows;
  Rows hidden_states;
  Rows logits;
};

inline void decode(Index num_threads, const Decoder& decoder, Rows embeddings, const Rotation* rotations,
                   const PagedBatch& batch, const DecoderOutputs& outputs) {
  const Index hidden_size = decoder.head.matrix.num_inputs;
  const Blocks all{decoder.blocks, decoder.blocks + decoder.num_blocks};
  Widths most{hidden_size, decoder.max_columns};  // a branch's results fit in `scratch`
  all.for_each([&](const auto& block) {
    most = {std::max(most.scratch, block.widths().scratch), std::max(most.inputs, block.widths().inputs)};
  });
  require(all_below(outputs.rows, outputs.num_rows, batch.num_tokens), "output_rows must name rows being fed");

  // After the last block that mixes tokens, only the rows that are asked for go on, in a step of their own. If they
  // are many, that would save little and take much memory.
  const bool drops_rows = 8 * outputs.num_rows <= batch.num_tokens;
  const Block* cut = all.end;
  while (drops_rows && cut > all.begin && !cut[-1].mixes_tokens()) --cut;
  const Blocks body{all.begin, cut}, tail{cut, outputs.num_rows ? all.end : cut};
  const PagedBatch kept{nullptr, nullptr, nullptr, nullptr, 0, outputs.num_rows, 0};
  Step step(num_threads, hidden_size, most, std::max(batch.num_tokens, outputs.num_rows), rotations, batch);
  std::optional<Step> last;
  if (tail.begin != tail.end) last.emplace(num_threads, hidden_size, most, outputs.num_rows, rotations, kept);
  body.for_each([&](const auto& block) { block.prepare(step); });
  tail.for_each([&](const auto& block) { block.prepare(*last); });

  run_team(num_threads, [&](Worker& worker) {
    worker.for_each(batch.num_tokens, [&](Index token) {
      write_row(step.stream[token], hidden_size, values_of(embeddings[token]));
    });
    body.for_each([&](const auto& block) { block.run(worker, step); });
    worker.for_each(last ? outputs.num_rows : 0, [&](Index row) {
      write_row(last->stream[row], hidden_size, values_of(step.stream[outputs.rows[row]]));
    });
    tail.for_each([&](const auto& block) { block.run(worker, *last); });
    worker.for_each(outputs.num_rows, [&](Index row) {
      const float* x = last ? last->stream[row] : step.stream[outputs.rows[row]];
      const float *weight = decoder.final_norm, *bias = decoder.final_norm_bias;
      float* y = outputs.hidden_states[row];
      if (bias) return write_row(y, hidden_size, layer_normed(x, hidden_size, weight, bias, decoder.norm_eps));
      write_row(y, hidden_size, rms_normed(x, hidden_size, weight, decoder.norm_eps));
    });
    step.linear.run(worker, outputs.num_rows, PlainInput{outputs.hidden_states}, decoder.head, {outputs.logits});
  });
}

}  // namespace omnizoo
