// Linear layers: rows are staged once, then the team multiplies them patch by patch.
#pragma once

#include "scratch.h"
#include "team.h"
#include "tile.h"

namespace omnizoo {

struct Projection {
  Matrix matrix;
  const float* bias;  // may be null
};

// What becomes of the sums: output = scale * activation(sums + bias) + residual.
struct Epilogue {
  Rows output;
  Activation activation = Activation::kNone;
  Rows residual = {};  // may be null, or the output itself
  float scale = 1;
};

// The input of a layer that takes its rows as they are.
struct PlainInput {
  Rows rows;

  auto operator()(Index row) const { return values_of(rows[row]); }
};

// Runs any number of linear layers, one after another, within the sizes that it was made for.
class Linear {
 public:
  Linear(Index num_threads, Index max_rows, Index max_inputs)
      : slab_rows_(std::clamp<Index>(kSlabFloats / StagedRows::size(1, max_inputs), kPatchRows, kMaxSlabRows)),
        sums_per_worker_(std::min(max_rows, kPatchRows) * kPatchPanels * kPanelWidth),
        staged_(StagedRows::size(std::min(max_rows, slab_rows_), max_inputs)),
        sums_(num_threads * sums_per_worker_) {}

  // `input(row)` gives a lazy row.
  template <class Input>
  void run(Worker& worker, Index num_rows, Input input, const Projection& projection, const Epilogue& epilogue) const {
    const Partition slabs(num_rows, slab_rows_);
    for (Index slab = 0; slab < slabs.num_parts; ++slab) {
      const Index first_row = slabs.start(slab);
      const StagedRows staged{staged_.data(), slabs.size(slab)};
      worker.for_each(staged.num_rows, [&](Index row) {
        staged.write(row, projection.matrix.num_inputs, input(first_row + row));
      });
      multiply(worker, {staged, first_row, projection, epilogue});
    }
  }

 private:
  // A slab is the rows that are staged at once, which bounds the working memory.
  static constexpr Index kSlabFloats = 1 << 20, kMaxSlabRows = 1024;
  // A patch is one item of work. Its sums and one block of its rows fit in the second-level cache.
  static constexpr Index kPatchRows = 144, kPatchPanels = 8;
  // With no more rows than this, memory is the limit, and a patch is a single panel read from front to back.
  static constexpr Index kStreamingRows = 32;
  static constexpr Index kPatchesPerWorker = 4;

  struct Slab {
    StagedRows rows;
    Index first_row;
    const Projection& projection;
    const Epilogue& epilogue;
  };

  struct Patch {
    Index first_row, num_rows, first_panel, num_panels;
  };

  void multiply(Worker& worker, const Slab& slab) const {
    const Matrix& matrix = slab.projection.matrix;
    const Partition bands(slab.rows.num_rows, kPatchRows);
    const Index fair_panels = bands.num_parts * matrix.num_panels() / (kPatchesPerWorker * worker.team_size());
    const bool is_streaming = slab.rows.num_rows <= kStreamingRows;
    const Partition groups(matrix.num_panels(), is_streaming ? 1 : std::clamp<Index>(fair_panels, 1, kPatchPanels));
    float* sums = sums_.data() + worker.id() * sums_per_worker_;

    with_format(matrix.format, [&](auto weight) {
      worker.for_each(bands.num_parts * groups.num_parts, [&](Index item) {
        const Index band = item / groups.num_parts, group = item % groups.num_parts;
        const Patch patch{bands.start(band), bands.size(band), groups.start(group), groups.size(group)};
        multiply_patch<decltype(weight)>(slab, patch, sums);
      });
    });
  }

  template <class Weight>
  static void multiply_patch(const Slab& slab, const Patch& patch, float* patch_sums) {
    const Matrix& matrix = slab.projection.matrix;
    const Partition tiles(patch.num_rows, kTileRows);
    const Index lookahead_step = ceil_div(kPanelWidth * sizeof(Weight), tiles.num_parts);
    const auto block_of = [&](Index panel, Index input) {
      return matrix.panel<Weight>(patch.first_panel + panel) + input * kPanelWidth;
    };

    for (Index input = 0; input < matrix.num_inputs; input += kBlockDepth) {
      const Index depth = std::min(kBlockDepth, matrix.num_inputs - input);
      const bool is_last_block = input + depth == matrix.num_inputs;
      for (Index panel = 0; panel < patch.num_panels; ++panel) {
        // The tiles share the prefetching of the weights that come next, so that memory never stands idle.
        const Weight* next = patch.num_panels == 1          ? block_of(0, input + kBlockDepth)
                             : panel + 1 < patch.num_panels ? block_of(panel + 1, input)
                             : is_last_block                ? block_of(panel + 1, 0)
                                                            : block_of(0, input + depth);
        for (Index tile = 0; tile < tiles.num_parts; ++tile) {
          const Index row = patch.first_row + tiles.start(tile), num_rows = tiles.size(tile);
          const Index column = (patch.first_panel + panel) * kPanelWidth;
          const Rows sums = Rows{patch_sums, kPanelWidth}.from_row(panel * patch.num_rows + tiles.start(tile));
          const char* share = reinterpret_cast<const char*>(next) + tile * depth * lookahead_step;
          const Lookahead lookahead{share, lookahead_step};
          if (is_last_block) prefetch_results(slab, row, num_rows, column);
          multiply_tile<Weight>({slab.rows.at(row, input), block_of(panel, input), depth, sums, input > 0, lookahead},
                                num_rows);
          if (is_last_block) finish_tile(slab, row, num_rows, column, sums);
        }
      }
    }
  }

  ALWAYS_INLINE static void prefetch_results(const Slab& slab, Index first_row, Index num_rows, Index column) {
    for (const Rows& rows : {slab.epilogue.output, slab.epilogue.residual}) {
      if (!rows.data) continue;
      for (Index row = 0; row < num_rows; ++row) {
        const float* start = rows[slab.first_row + first_row + row] + column;
        prefetch(start);
        prefetch(start + kPanelWidth / 2);
      }
    }
  }

  static void finish_tile(const Slab& slab, Index first_row, Index num_rows, Index first_column, Rows sums) {
    const Epilogue epilogue = slab.epilogue;
    const float* bias = slab.projection.bias;
    const Index width = std::min(kPanelWidth, slab.projection.matrix.num_outputs - first_column);
    for_vectors(width, [&](Index start, Index count) {
      const Index column = first_column + start;
      const Floats offset = bias ? load(bias + column, count) : Floats{};
      for (Index i = 0; i < num_rows; ++i) {
        const Index row = slab.first_row + first_row + i;
        Floats y = epilogue.scale * activate(epilogue.activation, load(sums[i] + start) + offset);
        if (epilogue.residual.data) y += load(epilogue.residual[row] + column, count);
        store(epilogue.output[row] + column, y, count);
      }
    });
  }

  const Index slab_rows_;
  const Index sums_per_worker_;
  const Scratch staged_;
  const Scratch sums_;
};

}  // namespace omnizoo
