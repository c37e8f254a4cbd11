// A gated MLP, as a block of the decoder.
#pragma once

#include "step.h"

namespace omnizoo {

struct GatedMlpBlock {
  Branch branch;
  Projection gate_up;
  Projection down;
  Activation activation;

  Widths widths() const { return {gate_up.matrix.num_outputs, down.matrix.num_inputs}; }

  void prepare(Step&) const {}

  void run(Worker& worker, const Step& step) const {
    const Index num_tokens = step.batch.num_tokens;
    const auto gate = [&](Index token) { return gated(step.scratch[token], down.matrix.num_inputs, activation); };
    step.linear.run(worker, num_tokens, step.normed(branch.norm, branch.norm_eps), gate_up, {step.scratch});
    step.add_product(worker, branch, gate, down);
  }
};

}  // namespace omnizoo
