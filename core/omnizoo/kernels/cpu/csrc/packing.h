// Whole matrices into panels, and rows back out of them.
#pragma once

#include "grouped.h"
#include "scratch.h"
#include "team.h"

namespace omnizoo {

template <class Weight>
void pack_matrix(Index num_threads, const Weight* weights, Index row_stride, const Matrix& matrix) {
  const Index num_inputs = matrix.num_inputs, stride = rotated_stride(num_inputs);
  const Scratch rotated(matrix.is_quantized() ? num_threads * kLanes * stride : 0);
  const bool is_small = matrix.num_outputs * num_inputs < kValuesWorthWaking;
  run_team(is_small ? 1 : num_threads, [&](Worker& worker) {
    worker.for_each(matrix.num_panels(), [&](Index index) {
      const Index row = index * kPanelWidth, num_rows = std::min(kPanelWidth, matrix.num_outputs - row);
      const PanelRows<Weight> rows{weights + row * row_stride, row_stride, num_rows, num_inputs};
      char* panel = matrix.panel<char>(index);
      if (matrix.is_quantized()) {
        const Rows own = Rows{rotated.data(), stride}.from_row(worker.id() * kLanes);
        if (matrix.encoding == Encoding::kInt8) return Quantized<Int8Blocks>::pack(rows, panel, own);
        return Quantized<Int4Blocks>::pack(rows, panel, own);
      }
#if defined(OMNIZOO_BF16)
      if constexpr (std::is_same_v<Weight, BFloat16>) {
        if (matrix.encoding == Encoding::kBFloat16Pairs) return BFloat16Pairs::pack(rows, panel);
      }
#endif
      pack_panel(rows.data, row_stride, num_rows, num_inputs, matrix.panel<Weight>(index));
    });
  });
}

template <class Weight>
void gather_row(Widened<Weight>, const Matrix& matrix, Index row, float* to) {
  unpack_row<Weight>(matrix, row, to);
}

template <class Codec>
void gather_row(Codec, const Matrix& matrix, Index row, float* to) {
  Codec::unpack(matrix.panel<char>(row / kPanelWidth), row % kPanelWidth, matrix.num_inputs, to);
}

inline void gather_row(const Matrix& stack, Index row, float* to) {
  const Matrix* matrix = &stack.part(0);
  while (row >= matrix->num_outputs) row -= matrix++->num_outputs;
  if (matrix->encoding == Encoding::kGrouped) return gather_grouped(*matrix, row, to);
  with_encoding(*matrix, [&](auto codec) { gather_row(codec, *matrix, row, to); });
}

}  // namespace omnizoo
