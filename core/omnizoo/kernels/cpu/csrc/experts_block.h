// A mixture of experts, perhaps beside one that all tokens share, as a block of the decoder.
#pragma once

#include "step.h"

namespace omnizoo {

struct SharedExpert {
  Projection gate_up;
  Projection down;
  Projection gate;
};

struct ExpertsBlock {
  Branch branch;
  Projection router;
  Experts experts;
  const SharedExpert* shared;  // may be null

  Widths widths() const {
    const Index hidden_size = experts.hidden_size();
    if (!shared) return {hidden_size + experts.num_experts, 0};
    const Index shared_scratch = hidden_size + shared->gate_up.matrix.num_outputs;
    return {hidden_size + std::max(experts.num_experts, shared_scratch), shared->down.matrix.num_inputs};
  }

  void prepare(Step& step) const { step.plan_mixture(experts); }

  void run(Worker& worker, const Step& step) const {
    const Index num_tokens = step.batch.num_tokens, hidden_size = step.hidden_size;
    const Rows mixed = step.scratch, spare = mixed.from_column(hidden_size);
    const auto normed = step.normed(branch.norm, branch.norm_eps);
    step.linear.run(worker, num_tokens, normed, router, {spare});
    step.mixture_for(experts)->run(worker, normed, spare, experts, mixed);
    if (shared) add_shared(worker, step, mixed, spare);
    step.add_scratch(worker, branch);
  }

 private:
  void add_shared(Worker& worker, const Step& step, Rows mixed, Rows results) const {
    const Index num_tokens = step.batch.num_tokens, width = shared->down.matrix.num_inputs;
    const Rows spare = results.from_column(step.hidden_size);
    const auto normed = step.normed(branch.norm, branch.norm_eps);
    const auto gate = [&](Index token) { return gated(spare[token], width, experts.activation); };
    step.linear.run(worker, num_tokens, normed, shared->gate_up, {spare});
    step.linear.run(worker, num_tokens, gate, shared->down, {results});
    step.linear.run(worker, num_tokens, normed, shared->gate, {spare});
    worker.for_each(num_tokens, [&](Index token) {
      write_row(mixed[token], step.hidden_size, added(mixed[token], sigmoid_gated(results[token], spare[token][0])));
    });
  }
};

}  // namespace omnizoo
