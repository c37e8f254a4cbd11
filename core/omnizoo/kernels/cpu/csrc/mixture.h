// A mixture of experts. Each pair of a token and an expert that it takes is a row, and rows are sorted by expert.
//
// So an expert is read once for all its tokens, and each token's sum runs through its experts in rising order. The
// rows go through in rounds, which bound the working memory. All experts of a round are multiplied in one loop.
#pragma once

#include <map>

#include "linear.h"

namespace omnizoo {

struct Experts {
  const Projection* gate_up;  // [num_experts], like down
  const Projection* down;
  Index num_experts;
  Index num_taken;
  Activation activation;
  bool renormalizes;
  const float* scales = nullptr;  // of each expert's share
  Index max_columns = 0;          // of any matrix, where that is more than its inputs

  Index hidden_size() const { return down->matrix.num_outputs; }
  Index width() const { return down->matrix.num_inputs; }
  Index depth() const { return round_up(std::max({hidden_size(), width(), max_columns}), kBlockDepth); }
  std::array<Index, 5> shape() const { return {num_experts, num_taken, hidden_size(), width(), depth()}; }
};

// Working memory for the layers of a step whose experts have one shape.
class Mixture {
 public:
  Mixture(Index num_threads, Index num_tokens, const Experts& experts)
      : shape_(experts.shape()),
        num_tokens_(num_tokens),
        num_rows_(num_tokens * experts.num_taken),
        round_rows_(std::min(num_rows_, Linear::kPatchRows)),
        linear_(num_threads, round_rows_, experts.depth()),
        memory_(round_rows_ * (2 * experts.width() + experts.hidden_size())),
        choices_(new Choice[num_rows_]),
        sorted_(new Choice[num_rows_]),
        places_(new Index[experts.num_experts]) {
    add_layer(experts);
  }

  bool fits(const Experts& experts) const { return experts.shape() == shape_; }

  // Call it before the team starts, since it may throw.
  void add_layer(const Experts& experts) {
    bands_[&experts].reserve(std::min(num_rows_, experts.num_experts + num_rows_ / Linear::kPatchRows));
  }

  // `input(token)` gives a lazy row.
  template <class Input>
  void run(Worker& worker, Input input, Rows scores, const Experts& experts, Rows output) const {
    const Index hidden_size = experts.hidden_size(), width = experts.width();
    std::vector<Band>& bands = bands_.find(&experts)->second;
    worker.for_each(num_tokens_, [&](Index token) {
      choose(token, scores[token], experts);
      std::fill_n(output[token], hidden_size, 0.0f);
    });
    worker.for_each(1, [&](Index) { sort_by_expert(experts, bands); });

    const Rows gates{memory_.data(), 2 * width}, results{gates[round_rows_], hidden_size};
    const Choice* rows = sorted_.get();
    for (const Band *first = bands.data(), *end = first + bands.size(); first < end;) {
      const Bands round{first, std::find_if(first + 1, end, [](const Band& band) { return band.first_row == 0; })};
      linear_.run(worker, round, [&](Index row) { return input(rows[row].token); }, experts.gate_up, {gates});
      const auto gate = [&](Index row) { return gated(gates[row], width, experts.activation); };
      linear_.run(worker, round, gate, experts.down, {results});
      const Partition parts(ceil_div(hidden_size, kLanes), kSummedColumns / kLanes);
      worker.for_each(parts.num_parts, [&](Index part) {
        const Index column = parts.start(part) * kLanes;
        add_shares(rows, round.num_rows(), results.from_column(column), output.from_column(column),
                   std::min(parts.size(part) * kLanes, hidden_size - column));
      });
      rows += round.num_rows();
      first = round.end;
    }
  }

 private:
  // A round may have several rows of one token, so workers share the sums out by column.
  static constexpr Index kSummedColumns = 256;

  struct Choice {
    int32_t token, expert;
    float share;
  };

  void choose(Index token, const float* scores, const Experts& experts) const {
    const Index num_taken = experts.num_taken;
    Choice* best = choices_.get() + token * num_taken;
    for (Index expert = 0; expert < experts.num_experts; ++expert) {
      Index place = std::min(expert, num_taken);
      for (; place > 0 && scores[expert] > scores[best[place - 1].expert]; --place) {
        if (place < num_taken) best[place] = best[place - 1];
      }
      if (place < num_taken) best[place] = {int32_t(token), int32_t(expert), 0};
    }

    const float peak = scores[best->expert];
    const auto weights = [&](Index start, Index count) { return exp_nonpositive(load(scores + start, count) - peak); };
    const float total = sum_of(experts.num_experts, weights);
    float taken = 0;
    for (Index i = 0; i < num_taken; ++i) taken += best[i].share = weights(best[i].expert, 1)[0] / total;
    for (Index i = 0; i < num_taken; ++i) {
      if (experts.renormalizes) best[i].share /= taken;
      if (experts.scales) best[i].share *= experts.scales[best[i].expert];
    }
  }

  // Each band counts its rows from the start of its round.
  void sort_by_expert(const Experts& experts, std::vector<Band>& bands) const {
    std::fill_n(places_.get(), experts.num_experts, 0);
    for (Index row = 0; row < num_rows_; ++row) ++places_[choices_[row].expert];
    for (Index expert = 0, num_placed = 0, in_round = 0; expert < experts.num_experts; ++expert) {
      const Index count = std::exchange(places_[expert], num_placed);
      if (count == 0) continue;
      num_placed += count;
      const Partition parts(count, Linear::kPatchRows);
      for (Index part = 0; part < parts.num_parts; ++part) {
        if (in_round + parts.size(part) > round_rows_) in_round = 0;
        bands.push_back({in_round, parts.size(part), expert});
        in_round += parts.size(part);
      }
    }
    for (Index row = 0; row < num_rows_; ++row) sorted_[places_[choices_[row].expert]++] = choices_[row];
  }

  static void add_shares(const Choice* rows, Index num_rows, Rows results, Rows output, Index width) {
    for (Index row = 0; row < num_rows; ++row) {
      const Floats share = splat(rows[row].share);
      float *sums = output[rows[row].token], *result = results[row];
      write_row(sums, width, [&](Index start, Index count) {
        return mul_add(load(result + start, count), share, load(sums + start, count));
      });
    }
  }

  const std::array<Index, 5> shape_;
  const Index num_tokens_;
  const Index num_rows_;
  const Index round_rows_;
  const Linear linear_;
  const Scratch memory_;
  const std::unique_ptr<Choice[]> choices_;  // [token][num_taken], best first
  const std::unique_ptr<Choice[]> sorted_;
  const std::unique_ptr<Index[]> places_;  // of each expert's next row
  // Each layer keeps its own, since they set the lengths of its loops, and a late worker still has to count those.
  mutable std::map<const Experts*, std::vector<Band>> bands_;
};

}  // namespace omnizoo
