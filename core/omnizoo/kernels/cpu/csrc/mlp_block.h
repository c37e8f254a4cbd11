// MLPs, gated or plain, as blocks of the decoder.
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
    const auto gate = [&](Index token) { return gated(step.scratch[token], down.matrix.num_inputs, activation); };
    step.project(worker, branch, gate_up, {step.scratch});
    step.add_product(worker, branch, gate, down);
  }
};

struct PlainMlpBlock {
  Branch branch;
  Projection up;
  Projection down;
  Activation activation;

  Widths widths() const { return {up.matrix.num_outputs, down.matrix.num_inputs}; }

  void prepare(Step&) const {}

  void run(Worker& worker, const Step& step) const {
    step.project(worker, branch, up, {step.scratch, activation});
    step.add_product(worker, branch, PlainInput{step.scratch}, down);
  }
};

}  // namespace omnizoo
