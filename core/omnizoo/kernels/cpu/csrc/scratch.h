// Working memory that a calling thread reuses from call to call, because fresh pages cost a fault each.
#pragma once

#include <memory>
#include <new>
#include <vector>

#include "vector.h"

namespace omnizoo {

// Uninitialised floats, aligned to a cache line. Make it before a team starts, since it may throw std::bad_alloc.
class Scratch {
 public:
  explicit Scratch(Index size) {
    std::vector<Block>& spares = spare_blocks();
    spares.reserve(kMaxSpares);  // so that the destructor never allocates
    const auto fit = std::find_if(spares.begin(), spares.end(), [&](const Block& spare) {
      return spare.size >= size && spare.size <= 2 * size;
    });
    if (fit == spares.end()) {
      block_.data.reset(static_cast<float*>(::operator new(size * sizeof(float), kAlignment)));
      block_.size = size;
    } else {
      block_ = std::move(*fit);
      spares.erase(fit);
    }
  }

  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  ~Scratch() {
    if (block_.size > kMaxSpareFloats) return;
    std::vector<Block>& spares = spare_blocks();
    Index total = block_.size;
    for (const Block& spare : spares) total += spare.size;
    while (total > kMaxSpareFloats || spares.size() == kMaxSpares) {
      total -= spares.front().size;
      spares.erase(spares.begin());
    }
    spares.push_back(std::move(block_));
  }

  float* data() const { return block_.data.get(); }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  static constexpr size_t kMaxSpares = 16;
  static constexpr Index kMaxSpareFloats = 8 << 20;

  struct Release {
    void operator()(float* data) const { ::operator delete(data, kAlignment); }
  };

  struct Block {
    std::unique_ptr<float, Release> data;
    Index size = 0;
  };

  // Oldest first.
  static std::vector<Block>& spare_blocks() {
    thread_local std::vector<Block> blocks;
    return blocks;
  }

  Block block_;
};

}  // namespace omnizoo
