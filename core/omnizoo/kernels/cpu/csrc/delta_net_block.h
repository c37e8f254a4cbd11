// A gated delta net, as a block of the decoder.
#pragma once

#include "step.h"

namespace omnizoo {

struct DeltaNetBlock {
  Branch branch;
  Projection inputs;
  Projection gates;
  Projection output;
  DeltaRule rule;
  StateSlots states;

  Widths widths() const {
    return {inputs.matrix.num_outputs + gates.matrix.num_outputs + DeltaLayer::scratch_width(rule), rule.value_width()};
  }

  void prepare(Step& step) const { step.plan_recurrence(rule, states); }

  void run(Worker& worker, const Step& step) const {
    const Index num_tokens = step.batch.num_tokens;
    const Rows gate_rows = step.scratch.from_column(inputs.matrix.num_outputs);
    const Rows scratch = gate_rows.from_column(gates.matrix.num_outputs);
    const DeltaLayer layer{rule, step.batch, states.slots, step.scratch, gate_rows, scratch};
    const auto normed = step.normed(branch.norm, branch.norm_eps);
    step.linear.run(worker, num_tokens, normed, inputs, {layer.inputs});
    step.linear.run(worker, num_tokens, normed, gates, {layer.gates});
    step.recurrence_for(rule, states)->run(worker, layer, layer.values());
    step.add_product(worker, branch, PlainInput{layer.values()}, output);
  }
};

}  // namespace omnizoo
