// Which keys of its sequence a query sees, and how they are scored.
#pragma once

#include "vector.h"

namespace omnizoo {

struct AttentionRule {
  float scale;
  float soft_cap;  // 0 for none, like window
  Index window;
  bool sees_ahead;
  bool crosses = false;

  bool operator==(const AttentionRule& other) const {
    return scale == other.scale && soft_cap == other.soft_cap && window == other.window &&
           sees_ahead == other.sees_ahead && crosses == other.crosses;
  }

  Index first_seen_from(Index position) const { return window ? std::max<Index>(position + 1 - window, 0) : 0; }
};

// A range of keys.
struct Sight {
  Index start, stop;
};

struct Mask {
  AttentionRule rule;
  const int32_t* horizons;  // of each token being fed; null if none sees ahead

  Sight sight_of(Index token, Index position, Index num_keys) const {
    if (rule.crosses) return {0, num_keys};
    return {rule.first_seen_from(position), horizons ? horizons[token] : position + 1};
  }
};

}  // namespace omnizoo
