// The paged KV cache: writing to it, and reading it as a source for attention.
//
// Within a page and a head, keys are stored [channel][token] and values [token][channel]. Both are then already the
// way round that a panel needs.
#pragma once

#include "attention.h"
#include "batch.h"
#include "pages.h"

namespace omnizoo {

// One layer's: [keys, values][page][kv_head][kPageSize * head_size]
struct KvCache {
  void* data;
  Format format;
  Index num_pages;
};

// The batch as a layer with this rule reads it: with that layer's pages, and horizons only if it sees ahead.
inline PagedBatch under_rule(PagedBatch batch, const AttentionRule& rule) {
  if (!rule.sees_ahead) batch.horizons = nullptr;
  if (rule.crosses) {
    batch.page_table = batch.cross_page_table;
    batch.lengths = batch.cross_lengths;
    batch.table_width = batch.cross_table_width;
  } else if (rule.window && batch.window_slots) {
    batch.page_table = batch.window_page_table;
    batch.slots = batch.window_slots;
    batch.table_width = batch.window_table_width;
  }
  return batch;
}

inline void check_slots(const PagedBatch& batch, const KvCache& cache) {
  require(all_below(batch.slots, batch.num_tokens, cache.num_pages * kPageSize), "slots must lie inside the cache");
}

// Checks every index that will be followed.
inline Attention plan_over_cache(Index num_threads, const Heads& heads, const AttentionRule& rule,
                                 const PagedBatch& whole_batch, const KvCache& cache) {
  const PagedBatch batch = under_rule(whole_batch, rule);
  check_query_starts(batch);
  require(!rule.crosses || batch.lengths, "a rule that crosses needs cross_page_table and cross_lengths");
  if (!rule.crosses) check_slots(batch, cache);
  std::vector<Span> spans;
  for (Index sequence = 0; sequence < batch.num_sequences; ++sequence) {
    const Index start = batch.query_starts[sequence];
    const Span span{start, batch.query_starts[sequence + 1] - start, batch.lengths[sequence]};
    const Index num_cached = span.num_keys - span.num_tokens, num_pages = ceil_div(span.num_keys, kPageSize);
    require(rule.crosses || num_cached >= 0, "lengths must include the tokens being fed");
    require(!rule.crosses || span.num_keys > 0, "cross_lengths must be above 0");
    require(num_pages <= batch.table_width, "page_table must have a page for every token of every sequence");
    const Index first_page = rule.first_seen_from(num_cached) / kPageSize;
    const int32_t* pages = batch.page_table + sequence * batch.table_width;
    require(all_below(pages + first_page, num_pages - first_page, cache.num_pages),
            "page_table must name pages inside the cache");
    for (Index token = 0; batch.horizons && token < span.num_tokens; ++token) {
      const Index horizon = batch.horizons[start + token];
      require(horizon > num_cached + token && horizon <= span.num_keys,
              "horizons must include the token itself, and lie within its sequence's length");
    }
    spans.push_back(span);
  }
  return Attention(num_threads, heads, spans, Mask{rule, batch.horizons});
}

class CacheLayer {
 public:
  static constexpr bool kIsCausal = true;

  CacheLayer(const KvCache& cache, const Heads& heads, const AttentionRule& rule, const PagedBatch& batch)
      : cache_(cache), heads_(heads), rule_(rule), batch_(under_rule(batch, rule)) {}

  void write(Index token, Index kv_head, const float* key, const float* value) const {
    const Index page = batch_.slots[token] / kPageSize, offset = batch_.slots[token] % kPageSize;
    with_format(cache_.format, [&](auto stored) {
      using Stored = decltype(stored);
      Stored* keys = page_of<Stored>(kKeys, page, kv_head) + offset;
      for_vectors(heads_.head_size, [&](Index channel, Index count) {
        Stored narrowed[kLanes];
        store(narrowed, load(key + channel, count));
        for (Index i = 0; i < count; ++i) keys[(channel + i) * kPageSize] = narrowed[i];
      });
      Stored* values = page_of<Stored>(kValues, page, kv_head) + offset * heads_.head_size;
      write_row(values, heads_.head_size, values_of(value));
    });
  }

  void write_all(Worker& worker, Rows keys, Rows values) const {
    worker.for_each(batch_.num_tokens * heads_.num_kv_heads, [&](Index item) {
      const Index token = item / heads_.num_kv_heads, kv_head = item % heads_.num_kv_heads;
      write(token, kv_head, keys[token] + kv_head * heads_.head_size, values[token] + kv_head * heads_.head_size);
    });
  }

  // Keys past the sequence's end come along with their page, but their scores are never used.
  template <class Visit>
  void with_block(const BlockRequest& request, const KeyBlock& spare, Visit visit) const {
    with_format(cache_.format, [&](auto stored) {
      const auto block = find_block<decltype(stored)>(request);
      if (request.num_rows <= kMaxRowsInPlace) return visit(block);
      block.copy_to(spare, request.num_keys);
      visit(spare);
    });
  }

 private:
  enum Half { kKeys, kValues };

  static constexpr Index kMaxRowsInPlace = 64;

  template <class Stored>
  PagedBlock<Stored> find_block(const BlockRequest& request) const {
    const Index head = request.kv_head, first = request.first_key / kPageSize;
    PagedBlock<Stored> block{{}, heads_.head_size};
    for (Index i = 0; i < ceil_div(request.num_keys, kPageSize); ++i) {
      const Index page = page_at(request.span, first + i);
      block.pages[i] = {page_of<Stored>(kKeys, page, head), page_of<Stored>(kValues, page, head),
                        upcoming_keys<Stored>(request.span, head, first + i)};
    }
    return block;
  }

  // A worker usually goes on to a head's next block, after the last to the next head, and then to the next sequence.
  template <class Stored>
  const Stored* upcoming_keys(Index sequence, Index kv_head, Index position) const {
    position += kBlockPages;
    if (position >= num_pages_of(sequence)) {
      kv_head = (kv_head + 1) % heads_.num_kv_heads;
      const Index next = sequence + 1;
      if (kv_head == 0 && next < batch_.num_sequences && num_pages_of(next) > 0) sequence = next;
      const Index first_page = rule_.first_seen_from(batch_.lengths[sequence] - 1) / kPageSize;
      position = std::min(first_page + position % kBlockPages, num_pages_of(sequence) - 1);
    }
    return page_of<Stored>(kKeys, page_at(sequence, position), kv_head);
  }

  Index num_pages_of(Index sequence) const { return ceil_div(batch_.lengths[sequence], kPageSize); }

  Index page_at(Index sequence, Index position) const {
    return batch_.page_table[sequence * batch_.table_width + position];
  }

  template <class Stored>
  Stored* page_of(Half half, Index page, Index kv_head) const {
    const Index index = (half * cache_.num_pages + page) * heads_.num_kv_heads + kv_head;
    return static_cast<Stored*>(cache_.data) + index * kPageSize * heads_.head_size;
  }

  const KvCache cache_;
  const Heads heads_;
  const AttentionRule rule_;
  const PagedBatch batch_;
};

}  // namespace omnizoo
