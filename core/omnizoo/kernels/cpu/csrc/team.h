// Threads that run a series of loops inside one parallel region.
#pragma once

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "vector.h"

namespace omnizoo {

struct alignas(kCacheLine) Counter {
  std::atomic<Index> value{0};
};

// One thread's view of its team. All workers must call the same loops in the same order, and write nothing shared
// outside them.
//
// A loop ends when its items are done, not when all workers have arrived. So a worker that starts late, or loses its
// core between items, holds nobody up: it later passes through the loops that it missed and finds them empty.
class Worker {
 public:
  Worker(Index id, std::vector<Counter>& cursors, Counter& finished)
      : id_(id), cursors_(cursors), finished_(finished) {}

  Index id() const { return id_; }
  Index team_size() const { return Index(cursors_.size()); }

  // The first item of a worker's share.
  Index share_start(Index num_items, Index owner) const { return num_items * owner / team_size(); }

  // Memory that this worker reads next, and fetches whenever it waits for the others.
  void expect(const char* start, Index num_bytes) { expected_ = start, num_expected_ = num_bytes; }

  // Runs `body(item)` once for each item, and returns when the team has finished them all. Each worker has a share of
  // consecutive items, which keeps its reads sequential; after that it helps with the others' shares.
  template <class Body>
  void for_each(Index num_items, Body body) {
    const Index base = num_issued_;
    num_issued_ += num_items;
    for (Index turn = 0; turn < team_size() && !is_finished(); ++turn) {
      const Index owner = (id_ + turn) % team_size();
      const Index start = base + share_start(num_items, owner), stop = base + share_start(num_items, owner + 1);
      Index num_done = 0;
      for (Index item; (item = claim(cursors_[owner], start, stop)) < stop; ++num_done) body(item - base);
      if (num_done > 0) finished_.value.fetch_add(num_done, std::memory_order_release);
    }
    wait();
  }

 private:
  static constexpr Index kSpinsBeforeYielding = 1000;

  // Items are numbered through all loops, so a cursor only rises and needs no reset between them.
  static Index claim(Counter& cursor, Index start, Index stop) {
    Index seen = cursor.value.load(std::memory_order_relaxed);
    while (true) {
      const Index item = std::max(seen, start);
      if (item >= stop || cursor.value.compare_exchange_weak(seen, item + 1, std::memory_order_relaxed)) return item;
    }
  }

  bool is_finished() const { return finished_.value.load(std::memory_order_acquire) >= num_issued_; }

  void wait() {
    for (; num_expected_ > 0 && !is_finished(); expected_ += kCacheLine, num_expected_ -= kCacheLine) {
      prefetch(expected_);
    }
    for (Index spins = 0; !is_finished(); ++spins) {
      if (spins >= kSpinsBeforeYielding) std::this_thread::yield();
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      __asm__ volatile("yield");
#endif
    }
  }

  const Index id_;
  std::vector<Counter>& cursors_;
  Counter& finished_;
  Index num_issued_ = 0;
  const char* expected_ = nullptr;
  Index num_expected_ = 0;
};

// Runs `job(worker)`, which must not throw, on up to `num_threads` threads.
template <class Job>
void run_team(Index num_threads, Job job) {
  std::vector<Counter> cursors(num_threads);
  Counter finished;
  const auto work = [&](Index id) {
    Worker worker(id, cursors, finished);
    job(worker);
  };
  if (num_threads == 1) return work(0);
#if defined(_OPENMP)
#pragma omp parallel num_threads(num_threads)
  work(omp_get_thread_num());
#else
  std::vector<std::thread> helpers;
  helpers.reserve(num_threads);
  try {
    for (Index id = 1; id < num_threads; ++id) helpers.emplace_back(work, id);
  } catch (const std::exception&) {
    // The threads that did start take over the others' shares.
  }
  work(0);
  for (std::thread& helper : helpers) helper.join();
#endif
}

constexpr Index kValuesWorthWaking = 1 << 15;

// A team that runs a single loop, each of whose items touches about `item_values` values.
template <class Body>
void parallel_for(Index num_threads, Index num_items, Index item_values, Body body) {
  const bool is_small = num_items < 2 || num_items * item_values < kValuesWorthWaking;
  run_team(is_small ? 1 : num_threads, [&](Worker& worker) { worker.for_each(num_items, body); });
}

}  // namespace omnizoo
