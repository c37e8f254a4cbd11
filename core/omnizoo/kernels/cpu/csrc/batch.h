// Where a step's tokens lie. Its indices are checked in native code, where that costs far less than in Python.
#pragma once

#include <stdexcept>

#include "vector.h"

namespace omnizoo {

struct PagedBatch {
  const int32_t* query_starts;
  const int32_t* lengths;
  const int32_t* page_table;
  const int32_t* slots;
  Index num_sequences;
  Index num_tokens;
  Index table_width;
  const int32_t* state_sources;  // may be null, like all that follow
  const int32_t* state_targets;
  const int32_t* horizons = nullptr;
  const int32_t* window_page_table = nullptr;
  const int32_t* window_slots = nullptr;
  Index window_table_width = 0;
  const int32_t* cross_page_table = nullptr;
  const int32_t* cross_lengths = nullptr;
  Index cross_table_width = 0;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline bool all_below(const int32_t* indices, Index count, Index limit, Index lowest = 0) {
  return std::all_of(indices, indices + count, [&](int32_t index) { return index >= lowest && index < limit; });
}

inline void check_query_starts(const PagedBatch& batch) {
  const int32_t* starts = batch.query_starts;
  require(starts[0] == 0 && starts[batch.num_sequences] == batch.num_tokens,
          "query_starts must begin at 0 and end at the number of tokens");
  require(std::is_sorted(starts, starts + batch.num_sequences + 1), "query_starts must not decrease");
}

}  // namespace omnizoo
