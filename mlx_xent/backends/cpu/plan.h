// How the work is cut into tasks, and how threads share them. The cuts depend
// on the logits' layout alone, so results do not depend on the thread count.

#pragma once

#include <atomic>
#include <functional>

#include "pool.h"
#include "tile.h"

namespace xent {

inline Lanes choose_lanes(const Rows& rows) {
  if (rows.classes < 64) {
    return rows.count < rows.classes ? Lanes::classes : Lanes::rows;
  }
  Dim inner = rows.logits.row_dims.back();
  bool rows_are_closer = inner.stride != 0 &&
      std::abs(inner.stride) < std::abs(rows.logits.class_stride);
  return rows_are_closer && inner.size >= 8 ? Lanes::rows : Lanes::classes;
}

// A task is a band of rows, or with few bands, one chunk of a band's classes.
class Plan {
 public:
  Plan(const Rows& rows, Lanes lanes, int64_t max_band)
      : all_{{0, rows.count}, {0, rows.classes}} {
    int64_t wanted = lanes == Lanes::rows ? max_band : kTaskSize / rows.classes;
    band = std::min(std::clamp<int64_t>(wanted, 1, max_band), rows.count);
    bands = all_.rows.pieces(band);
    int64_t most =
        std::min(kEnoughTasks / bands, band * rows.classes / kTaskSize);
    // A multiple of 64 classes, so that chunks do not share cache lines.
    chunk_ = 64 * all_.classes.pieces(64 * std::max<int64_t>(most, 1));
    chunks = all_.classes.pieces(chunk_);
  }

  Block task(int64_t index) const {
    return {
        all_.rows.piece(index / chunks, band),
        all_.classes.piece(index % chunks, chunk_)};
  }

  // Calls `work` on ranges of tasks, from up to `threads` threads.
  void run(int threads, const std::function<void(Range)>& work) const {
    Range tasks{0, bands * chunks};
    int64_t worthwhile = all_.rows.size() * all_.classes.size() / kThreadSize;
    threads = std::min<int64_t>({threads, worthwhile, tasks.size()});
    if (threads <= 1) {
      return work(tasks);
    }
    // Long ranges keep threads from faulting on the same page.
    int64_t grain = tasks.pieces(8 * threads);
    std::atomic<int64_t> next = 0;
    Pool::of_this_thread().run(threads - 1, [&] {
      for (int64_t i; (i = next++) < tasks.pieces(grain);) {
        work(tasks.piece(i, grain));
      }
    });
  }

  int64_t band, bands, chunks;

 private:
  static constexpr int64_t kTaskSize = 1 << 15; // logits
  static constexpr int64_t kThreadSize = 1 << 17; // logits that repay a thread
  static constexpr int64_t kEnoughTasks = 128;

  Block all_;
  int64_t chunk_;
};

} // namespace xent
