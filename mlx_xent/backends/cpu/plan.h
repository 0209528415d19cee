// How the work is cut into tiles and tasks, and how threads share them. The
// cuts depend on the logits' layout alone, so results do not depend on the
// thread count.

#pragma once

#include <cstdlib>
#include <functional>

#include "band.h"

namespace xent {

// A task is a band of rows, or with few bands, one chunk of a band's classes.
class Plan {
 public:
  // For numbers of `size` bytes.
  Plan(const Call& call, int size);

  Block task(int64_t index) const {
    return {
        all_.rows.piece(index / chunks, band),
        all_.classes.piece(index % chunks, chunk_)};
  }

  // Calls `work` on ranges of tasks, from as many threads as pay.
  void run(const std::function<void(Range)>& work) const;

  // Whether a vector holds several rows at one class, as suits short rows and
  // a strided class axis, or several classes of one row.
  bool by_row;
  // A tile is a whole band if `by_row`, and otherwise one row.
  int tile_rows, tile_classes;
  int64_t band, bands, chunks;

 private:
  Block all_;
  int64_t chunk_;
  int threads_;
};

} // namespace xent
