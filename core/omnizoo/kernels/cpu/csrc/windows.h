// An encoder's keys and values as a source for attention.
#pragma once

#include "attention.h"

namespace omnizoo {

struct Window {
  Index query_start, query_stop, key_start, key_stop;

  Span span() const { return {query_start, query_stop - query_start, key_stop - key_start}; }
};

struct WindowedKeys {
  static constexpr bool kIsCausal = false;

  const Window* windows;
  Rows keys, values;

  HeadKeys head(Index span, Index column) const {
    const Window& window = windows[span];
    return {keys.from_row(window.key_start).from_column(column), values.from_row(window.key_start).from_column(column),
            window.span().num_keys};
  }
};

}  // namespace omnizoo
