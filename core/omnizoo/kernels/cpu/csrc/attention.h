// Shares attention out among a team. Where keys come from is left to a source. If its `kIsCausal`, it has:
//
//   void with_block(const BlockRequest& request, const KeyBlock& spare, Visit visit) const;
//
// It calls `visit` with the block: either `spare`, filled, or anything else that has `score` and `sum_values`.
// Any other source has `HeadKeys head(Index span, Index column) const`.
#pragma once

#include <optional>
#include <vector>

#include "scratch.h"
#include "softmax.h"
#include "team.h"
#include "unmasked.h"

namespace omnizoo {

// What an encoder may multiply in. Numbered as in native.py.
enum class Arithmetic : Index { kFloat32, kBFloat16, kInt8 };

struct Heads {
  Index num_heads;
  Index num_kv_heads;
  Index head_size;
  Arithmetic arithmetic;

  Index group_size() const { return num_heads / num_kv_heads; }
};

// Consecutive tokens that attend to the same keys: a window, or the new tokens of a sequence.
struct Span {
  Index first_token;
  Index num_tokens;
  Index num_keys;
};

struct BlockRequest {
  Index span, kv_head;
  Index first_key, num_keys;
  Index num_rows;  // of queries that will read the block
};

// A plan for some spans, with its working memory. One plan serves every layer of a step.
class Attention {
 public:
  // A causal source needs a mask, and then a span's tokens are the last of its keys.
  Attention(Index num_threads, Heads heads, const std::vector<Span>& spans, std::optional<Mask> mask = {})
      : heads_(heads),
        mask_(mask),
        plan_(make_plan(num_threads, spans)),
        worker_memory_(num_threads * floats_per_worker()),
        block_results_(plan_.num_block_results * Partial::size(heads.head_size)) {}

  template <class Source>
  void run(Worker& worker, Rows queries, const Source& source, Rows output) const {
    worker.for_each(Index(plan_.tasks.size()), [&](Index index) {
      const Task& task = plan_.tasks[index];
      if constexpr (Source::kIsCausal) {
        run_causal(task, workspace_of(worker), queries, source, output);
      } else if (heads_.arithmetic == Arithmetic::kInt8) {
        run_unmasked<RoundedOperands>(task, memory_of(worker), queries, source, output);
      } else if (heads_.arithmetic == Arithmetic::kBFloat16) {
        run_unmasked<ApproximateOperands>(task, memory_of(worker), queries, source, output);
      } else {
        run_unmasked<FloatOperands>(task, memory_of(worker), queries, source, output);
      }
    });
    worker.for_each(Index(plan_.merges.size()), [&](Index merge) { merge_blocks(plan_.merges[merge], output); });
  }

 private:
  // A task's queries and results stay in the second-level cache while the keys pass by.
  static constexpr Index kTaskValues = 1 << 15;
  // Loading a block of keys costs too much to do it for fewer rows than this.
  static constexpr Index kMinTaskRows = 96;
  static constexpr Index kTasksPerWorker = 8;
  // A token with its draft is split as one alone is, while the blocks' results take little memory.
  static constexpr Index kMaxDraftTokens = 16, kMaxDraftResults = 1 << 14;

  // Some tokens of a span, with all query heads of one KV head, against a range of keys. Rows are [token][head].
  struct Task {
    Index span, kv_head;
    Index first_token, num_tokens;
    Index first_position;  // of the first token, among its span's keys
    Index num_span_keys;
    Index key_start, key_stop;
    bool is_split = false;  // then it covers one block, and leaves its results to be merged
    Index first_result = 0;
  };

  struct Plan {
    std::vector<Task> tasks;
    std::vector<Task> merges;  // the split tasks, whole
    Index max_rows = 0;
    Index num_block_results = 0;
  };

  struct Workspace {
    KeyBlock block;
    StagedRows queries;
    Partials running, latest;
  };

  Index rows_of(const Task& task) const { return task.num_tokens * heads_.group_size(); }

  float* head_of(Rows tokens, const Task& task, Index row) const {
    const Index group_size = heads_.group_size();
    const Index head = task.kv_head * group_size + row % group_size;
    return tokens[task.first_token + row / group_size] + head * heads_.head_size;
  }

  // Blocks lie at fixed places in a sequence, so a task's first may be a short one.
  static Index block_stop(Index key) { return round_up(key + 1, kBlockKeys); }

  static Index num_blocks_of(const Task& task) {
    return ceil_div(task.key_stop, kBlockKeys) - task.key_start / kBlockKeys;
  }

  Sight sight_of(const Task& task, Index token) const {
    return mask_->sight_of(task.first_token + token, task.first_position + token, task.num_span_keys);
  }

  void narrow_to_sight(Task& task) const {
    task.key_start = task.key_stop = sight_of(task, 0).start / kPageSize * kPageSize;
    for (Index token = 0; token < task.num_tokens; ++token) {
      task.key_stop = std::max(task.key_stop, sight_of(task, token).stop);
    }
  }

  Plan make_plan(Index num_threads, const std::vector<Span>& spans) const {
    Index num_rows = 0;
    for (const Span& span : spans) num_rows += span.num_tokens * heads_.num_heads;
    const Index wanted_tasks = num_threads == 1 ? 1 : kTasksPerWorker * num_threads;
    // Without a mask, tasks cost the same, and fewer will do. Each prepares all its keys again.
    const Index most_rows = std::min(num_rows / wanted_tasks, kTaskValues / heads_.head_size) * (mask_ ? 1 : 2);
    const Index task_rows = std::max(kMinTaskRows, most_rows);
    const bool lacks_tasks = Index(spans.size()) * heads_.num_kv_heads < wanted_tasks;
    const Index grain = mask_ ? 1 : kBandQueries;

    Plan plan;
    for (Index index = 0; index < Index(spans.size()); ++index) {
      const Span& span = spans[index];
      const Partition chunks(ceil_div(span.num_tokens, grain), ceil_div(task_rows, grain * heads_.group_size()));
      for (Index kv_head = 0; kv_head < heads_.num_kv_heads; ++kv_head) {
        // Causal chunks grow in cost. The dearest come first, so that the cheap ones fill the gaps at the end.
        for (Index chunk = chunks.num_parts - 1; chunk >= 0; --chunk) {
          const Index start = chunks.start(chunk) * grain;
          const Index size = std::min(chunks.size(chunk) * grain, span.num_tokens - start);
          const Index position = span.num_keys - span.num_tokens + start;
          Task task{index, kv_head, span.first_token + start, size, position, span.num_keys, 0, span.num_keys};
          if (mask_) narrow_to_sight(task);
          plan.max_rows = std::max(plan.max_rows, rows_of(task));
          if (mask_ && lacks_tasks && is_worth_splitting(plan, span, task)) {
            add_split(plan, task);
          } else {
            plan.tasks.push_back(task);
          }
        }
      }
    }
    return plan;
  }

  // A few decoding sequences with a few KV heads cannot keep a team busy, so each block of keys becomes a task.
  bool is_worth_splitting(const Plan& plan, const Span& span, const Task& task) const {
    const Index num_blocks = num_blocks_of(task);
    const bool has_room = plan.num_block_results + num_blocks * rows_of(task) <= kMaxDraftResults;
    return num_blocks > 1 && (span.num_tokens == 1 || (span.num_tokens <= kMaxDraftTokens && has_room));
  }

  void add_split(Plan& plan, Task whole) const {
    whole.is_split = true;
    whole.first_result = plan.num_block_results;
    plan.merges.push_back(whole);
    for (Task part = whole; part.key_start < whole.key_stop; part.key_start = part.key_stop) {
      part.key_stop = std::min(block_stop(part.key_start), whole.key_stop);
      part.first_result = plan.num_block_results;
      plan.tasks.push_back(part);
      plan.num_block_results += rows_of(part);
    }
  }

  Index floats_per_worker() const {
    const Index head_size = heads_.head_size;
    if (!mask_) return UnmaskedAttention<FloatOperands>::memory_size(plan_.max_rows, head_size);
    const Index partials = (plan_.max_rows + kTileRows) * Partial::size(head_size);
    return round_up(KeyBlock::size(head_size) + StagedRows::size(plan_.max_rows, head_size) + partials, kPanelWidth);
  }

  float* memory_of(const Worker& worker) const { return worker_memory_.data() + worker.id() * floats_per_worker(); }

  Workspace workspace_of(const Worker& worker) const {
    const Index head_size = heads_.head_size;
    const KeyBlock block{memory_of(worker), head_size};
    const StagedRows queries{block.data + KeyBlock::size(head_size), plan_.max_rows};
    const Partials running{queries.data + StagedRows::size(plan_.max_rows, head_size), head_size};
    return {block, queries, running, running.from_row(plan_.max_rows)};
  }

  Partials results_of(const Task& task) const {
    return Partials{block_results_.data(), heads_.head_size}.from_row(task.first_result);
  }

  template <class Operands, class Source>
  void run_unmasked(const Task& task, float* memory, Rows queries, const Source& source, Rows output) const {
    const UnmaskedAttention<Operands> attention(memory, heads_.head_size);
    const auto in = [&](Rows tokens) { return [&, tokens](Index row) { return head_of(tokens, task, row); }; };
    attention.run(rows_of(task), in(queries), source.head(task.span, task.kv_head * heads_.head_size), in(output));
  }

  template <class Source>
  void run_causal(const Task& task, Workspace workspace, Rows queries, const Source& source, Rows output) const {
    const Index num_rows = rows_of(task), head_size = heads_.head_size;
    if (task.is_split) workspace.running = results_of(task);
    for (Index row = 0; row < num_rows; ++row) {
      workspace.queries.write(row, head_size, scaled(head_of(queries, task, row), mask_->rule.scale));
    }
    for (Index key = task.key_start; key < task.key_stop; key = block_stop(key)) {
      const Index num_keys = std::min(block_stop(key), task.key_stop) - key;
      const BlockRequest request{task.span, task.kv_head, key, num_keys, num_rows};
      source.with_block(request, workspace.block, [&](const auto& block) { absorb(task, key, block, workspace); });
    }
    if (task.is_split) return;
    for (Index row = 0; row < num_rows; ++row) workspace.running[row].finish(head_of(output, task, row), head_size);
  }

  template <class Block>
  void absorb(const Task& task, Index first_key, const Block& block, const Workspace& workspace) const {
    const Partition tiles(rows_of(task), kTileRows);
    for (Index tile = 0; tile < tiles.num_parts; ++tile) {
      const Index first_row = tiles.start(tile), num_rows = tiles.size(tile);
      Sight sights[kTileRows];
      Index num_keys = 0;
      for (Index row = 0; row < num_rows; ++row) {
        const Sight whole = sight_of(task, (first_row + row) / heads_.group_size());
        const Index start = std::max(whole.start, first_key), stop = std::min(whole.stop, block_stop(first_key));
        sights[row] = start < stop ? Sight{start - first_key, stop - first_key} : Sight{0, 0};
        num_keys = std::max(num_keys, sights[row].stop);
      }
      if (num_keys == 0 && !task.is_split) continue;

      // No row's sight starts before that of the row above. One that sees nothing yet gets a sum of no terms.
      const bool is_first = task.is_split || sight_of(task, first_row / heads_.group_size()).start >= first_key;
      const Partials running = workspace.running.from_row(first_row), results = is_first ? running : workspace.latest;
      attend_block(workspace.queries, first_row, num_rows, sights, num_keys, mask_->rule.soft_cap, block, results);
      if (is_first) continue;
      for (Index row = 0; row < num_rows; ++row) running[row].merge(workspace.latest[row], heads_.head_size);
    }
  }

  void merge_blocks(const Task& task, Rows output) const {
    const Partials results = results_of(task);
    const Index num_rows = rows_of(task), num_blocks = num_blocks_of(task);
    for (Index row = 0; row < num_rows; ++row) {
      for (Index block = 1; block < num_blocks; ++block) {
        results[row].merge(results[block * num_rows + row], heads_.head_size);
      }
      results[row].finish(head_of(output, task, row), heads_.head_size);
    }
  }

  const Heads heads_;
  const std::optional<Mask> mask_;
  const Plan plan_;
  const Scratch worker_memory_;
  const Scratch block_results_;
};

}  // namespace omnizoo
