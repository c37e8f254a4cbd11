// Linear layers: rows are staged once, then the team multiplies them patch by patch.
#pragma once

#include "grouped.h"
#include "scratch.h"
#include "team.h"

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

// Consecutive rows that one of several projections multiplies.
struct Band {
  Index first_row, num_rows, projection;
};

// One or more bands that follow each other from row 0.
struct Bands {
  const Band *begin, *end;

  Index num_rows() const { return end[-1].first_row + end[-1].num_rows; }
};

// Runs any number of linear layers, one after another, within the sizes that it was made for.
class Linear {
 public:
  // A patch is one item of work. Its sums and one block of its rows fit in the second-level cache.
  static constexpr Index kPatchRows = 144, kPatchPanels = 8;

  Linear(Index num_threads, Index max_rows, Index max_inputs)
      : slab_rows_(std::clamp<Index>(kSlabFloats / StagedRows::size(1, max_inputs), kPatchRows, kMaxSlabRows)),
        sums_per_worker_(std::min(max_rows, kPatchRows) * kPatchPanels * kPanelWidth),
        staged_(StagedRows::size(std::min(max_rows, slab_rows_), max_inputs)),
        sums_(num_threads * sums_per_worker_),
        rotated_stride_(rotated_stride(max_inputs)),
        rotated_(num_threads * rotated_stride_),
        row_scales_(new RowScale[std::min(max_rows, slab_rows_)]) {}

  // `input(row)` gives a lazy row.
  template <class Input>
  void run(Worker& worker, Index num_rows, Input input, const Projection& projection, const Epilogue& epilogue) const {
    const Partition slabs(num_rows, slab_rows_);
    for (Index slab = 0; slab < slabs.num_parts; ++slab) {
      const Partition parts(slabs.size(slab), kPatchRows);
      Band bands[ceil_div(kMaxSlabRows, kPatchRows)];
      for (Index part = 0; part < parts.num_parts; ++part) bands[part] = {parts.start(part), parts.size(part), 0};
      run(worker, {bands, bands + parts.num_parts}, input, &projection, epilogue, slabs.start(slab));
    }
  }

  // One slab, which always has room for kPatchRows rows. The projections' parts are all of one shape.
  template <class Input>
  void run(Worker& worker, Bands bands, Input input, const Projection* projections, const Epilogue& epilogue,
           Index first_row = 0) const {
    const StagedRows staged{staged_.data(), bands.num_rows()};
    for (Index part = 0; part < projections->matrix.num_parts; ++part) {
      if (bands.end - bands.begin == 1) expect_share(worker, projections[bands.begin->projection].matrix.part(part));
      worker.for_each(staged.num_rows, [&](Index row) {
        const Band* band = bands.begin;
        while (row >= band->first_row + band->num_rows) ++band;
        stage(worker, staged, row, projections[band->projection].matrix.part(part), input(first_row + row));
      });
      worker.expect(nullptr, 0);
      multiply(worker, {staged, first_row, epilogue}, bands, projections, part);
    }
  }

 private:
  // A slab is the rows that are staged at once, which bounds the working memory.
  static constexpr Index kSlabFloats = 1 << 20, kMaxSlabRows = 1024;
  // With no more rows than this, memory is the limit, and a patch is a single panel read from front to back.
  static constexpr Index kStreamingRows = 32;
  static constexpr Index kPatchesPerWorker = 4;

  // In bytes. The first Zen streams a tenth faster with a short one.
  static Index streaming_lookahead() {
#if defined(OMNIZOO_AVX2)
    if (__builtin_cpu_is("znver1")) return 1 << 10;
#endif
    return 16 << 10;
  }

  // While one worker stages a lone row, the others would leave memory idle.
  static void expect_share(Worker& worker, const Matrix& matrix) {
    worker.expect(matrix.panel<char>(worker.share_start(matrix.num_panels(), worker.id())), 2 * streaming_lookahead());
  }

  struct Slab {
    StagedRows rows;
    Index first_row;
    const Epilogue& epilogue;
  };

  struct Patch {
    const Matrix& matrix;
    const float* bias;  // of the whole stack
    Index first_row, num_rows, first_panel, num_panels;
  };

  template <class LazyRow>
  void stage(const Worker& worker, const StagedRows& staged, Index row, const Matrix& matrix, LazyRow values) const {
    float* rotated = rotated_.data() + worker.id() * rotated_stride_;
    if (matrix.encoding == Encoding::kGrouped) {
      write_row(rotated, matrix.num_inputs, values);
      return stage_grouped(staged, row, rotated, *matrix.groups);
    }
    if (matrix.is_quantized()) {
      const float largest = write_rotated(rotated, matrix.num_inputs, values, matrix.input_scales);
      row_scales_[row] = stage_integers(staged, row, rotated, matrix.num_inputs, largest);
      return;
    }
#if defined(OMNIZOO_BF16)
    if (matrix.encoding == Encoding::kBFloat16Pairs) {
      return BFloat16Pairs::stage(staged, row, matrix.num_inputs, values);
    }
#endif
    staged.write(row, matrix.num_inputs, values);
  }

  void multiply(Worker& worker, const Slab& slab, Bands bands, const Projection* projections, Index part) const {
    const Matrix& matrix = projections->matrix.part(part);
    const Index num_bands = bands.end - bands.begin;
    const Index fair_panels = num_bands * matrix.num_panels() / (kPatchesPerWorker * worker.team_size());
    const bool is_streaming = std::all_of(bands.begin, bands.end, [](Band b) { return b.num_rows <= kStreamingRows; });
    const Partition groups(matrix.num_panels(), is_streaming ? 1 : std::clamp<Index>(fair_panels, 1, kPatchPanels));
    float* sums = sums_.data() + worker.id() * sums_per_worker_;

    worker.for_each(num_bands * groups.num_parts, [&](Index item) {
      const Band band = bands.begin[item / groups.num_parts];
      const auto& [stack, bias] = projections[band.projection];
      const Index group = item % groups.num_parts;
      const Patch patch{stack.part(part), bias, band.first_row, band.num_rows, groups.start(group), groups.size(group)};
      if (patch.matrix.encoding == Encoding::kGrouped) return multiply_grouped_patch(slab, patch, sums);
      with_encoding(patch.matrix, [&](auto codec) { multiply_patch<decltype(codec)>(slab, patch, sums); });
    });
  }

  // The weights that are read after a block, which begins `at(panel, start)`, for prefetching.
  template <class At>
  ALWAYS_INLINE static const char* next_block(const Patch& patch, Index panel, Index start, bool is_last, At at) {
    return patch.num_panels == 1          ? at(0, start) + streaming_lookahead()
           : panel + 1 < patch.num_panels ? at(panel + 1, start)
           : is_last                      ? at(panel + 1, 0)
                                          : at(0, start + kBlockDepth);
  }

  static void multiply_grouped_patch(const Slab& slab, const Patch& patch, float* patch_sums) {
    const Index depth = patch.matrix.groups->num_columns;
    const auto block_of = [&](Index panel, Index start) {
      return GroupedBlock::levels_at(patch.matrix, patch.first_panel + panel, start);
    };
    for (Index start = 0; start < depth; start += kBlockDepth) {
      const bool is_last_block = start + kBlockDepth >= depth;
      for (Index panel = 0; panel < patch.num_panels; ++panel) {
        const Index column = (patch.first_panel + panel) * kPanelWidth;
        const Rows sums = Rows{patch_sums, kPanelWidth}.from_row(panel * patch.num_rows);
        const char* next = next_block(patch, panel, start, is_last_block, block_of);
        if (is_last_block) prefetch_results(slab, patch.first_row, patch.num_rows, patch.matrix.first_output + column);
        GroupedBlock block(patch.matrix, patch.first_panel + panel, start, next);
        block.multiply(slab.rows.at(patch.first_row, start), patch.num_rows, sums);
        if (is_last_block) finish_tile(slab, patch, patch.first_row, patch.num_rows, column, sums);
      }
    }
  }

  template <class Codec>
  void multiply_patch(const Slab& slab, const Patch& patch, float* patch_sums) const {
    const Matrix& matrix = patch.matrix;
    const Partition tiles(patch.num_rows, kTileRows);
    const Index lookahead_step = ceil_div(Codec::kBytesPerWord, tiles.num_parts);
    const Index num_words = Codec::num_words(matrix.num_inputs);
    const auto block_of = [&](Index panel, Index word) {
      return matrix.panel<char>(patch.first_panel + panel) + word * Codec::kBytesPerWord;
    };

    for (Index word = 0; word < num_words; word += kBlockDepth) {
      const Index depth = std::min(kBlockDepth, num_words - word);
      const bool is_last_block = word + depth == num_words;
      for (Index panel = 0; panel < patch.num_panels; ++panel) {
        // The tiles share the prefetching of the weights that come next, so that memory never stands idle.
        const char* next = next_block(patch, panel, word, is_last_block, block_of);
        for (Index tile = 0; tile < tiles.num_parts; ++tile) {
          const Index row = patch.first_row + tiles.start(tile), num_rows = tiles.size(tile);
          const Index column = (patch.first_panel + panel) * kPanelWidth;
          const Rows sums = Rows{patch_sums, kPanelWidth}.from_row(panel * patch.num_rows + tiles.start(tile));
          const Lookahead lookahead{next + tile * depth * lookahead_step, lookahead_step};
          if (is_last_block) prefetch_results(slab, row, num_rows, matrix.first_output + column);
          Codec::multiply({slab.rows.at(row, word), block_of(panel, word), depth, sums, word > 0, lookahead}, num_rows);
          if (!is_last_block) continue;
          if constexpr (Codec::kIsQuantized) {
            scale_sums(sums, row, num_rows, reinterpret_cast<const float*>(block_of(panel, num_words)));
          }
          finish_tile(slab, patch, row, num_rows, column, sums);
        }
      }
    }
  }

  // Turns integer sums into floats, in place.
  void scale_sums(Rows sums, Index first_row, Index num_rows, const float* column_scales) const {
    for (Index i = 0; i < num_rows; ++i) {
      const RowScale row = row_scales_[first_row + i];
      UNROLLED for (Index column = 0; column < kPanelWidth; column += kLanes) {
        const Floats sum = __builtin_convertvector(Ints(load_words(sums[i] + column) - row.excess), Floats);
        store(sums[i] + column, sum * row.scale * load(column_scales + column));
      }
    }
  }

  ALWAYS_INLINE static void prefetch_results(const Slab& slab, Index first_row, Index num_rows, Index column) {
    for (const Rows& rows : {slab.epilogue.output, slab.epilogue.residual}) {
      if (!rows.data) continue;
      for (Index row = 0; row < num_rows; ++row) {
        const float* start = rows[slab.first_row + first_row + row] + column;
        for (Index at : {Index{0}, kPanelWidth / 2}) {
          // Another core may hold a result's line, and must give it up before it is written.
          rows.data == slab.epilogue.output.data ? __builtin_prefetch(start + at, 1) : prefetch(start + at);
        }
      }
    }
  }

  static void finish_tile(const Slab& slab, const Patch& patch, Index first_row, Index num_rows, Index first_column,
                          Rows sums) {
    const Epilogue& epilogue = slab.epilogue;
    const Index row = slab.first_row + first_row, column = patch.matrix.first_output + first_column;
    const Index width = std::min(kPanelWidth, patch.matrix.num_outputs - first_column);
    // Copies, since a store might change anything that is reached through a reference.
    const Rows output = epilogue.output.from_row(row).from_column(column);
    const Rows residual = epilogue.residual.data ? epilogue.residual.from_row(row).from_column(column) : Rows{};
    const float scale = epilogue.scale, *bias = patch.bias ? patch.bias + column : nullptr;
    const auto finish = [=](Activation activation, Index start, Index count) __attribute__((always_inline)) {
      const Floats offset = bias ? load(bias + start, count) : Floats{};
      for (Index i = 0; i < num_rows; ++i) {
        Floats y = scale * activate(activation, load(sums[i] + start) + offset);
        if (residual.data) y += load(residual[i] + start, count);
        store(output[i] + start, y, count);
      }
    };
    if (width == kPanelWidth && epilogue.activation == Activation::kNone) {
      UNROLLED for (Index start = 0; start < kPanelWidth; start += kLanes) finish(Activation::kNone, start, kLanes);
    } else {
      const Activation activation = epilogue.activation;
      for_vectors(width, [=](Index start, Index count) { finish(activation, start, count); });
    }
  }

  const Index slab_rows_;
  const Index sums_per_worker_;
  const Scratch staged_;
  const Scratch sums_;
  const Index rotated_stride_;
  const Scratch rotated_;  // a row for each worker
  const std::unique_ptr<RowScale[]> row_scales_;
};

}  // namespace omnizoo
