// An encoder's keys and values as a source for attention.
#pragma once

#include "attention.h"

namespace omnizoo {

struct Window {
  Index query_start, query_stop, key_start, key_stop;

  Span span() const { return {query_start, query_stop - query_start, key_stop - key_start}; }
};

struct WindowedKeys {
  const Window* windows;
  Rows keys, values;

  template <class Visit>
  void with_block(const BlockRequest& request, const KeyBlock& block, Visit visit) const {
    const Index first_token = windows[request.span].key_start + request.first_key, num_keys = request.num_keys;
    const Index column = request.kv_head * block.head_size;
    for (Index key = 0; key < num_keys; key += kPanelWidth) {
      const Index num_rows = std::min(kPanelWidth, num_keys - key);
      pack_panel(keys[first_token + key] + column, keys.stride, num_rows, block.head_size, block.key(key));
    }
    for (Index key = 0; key < num_keys; ++key) block.write_value(key, values[first_token + key] + column);
    visit(block);
  }
};

}  // namespace omnizoo
