#include "plan.h"

#include <atomic>

#include "pool.h"

namespace xent {
namespace {

constexpr int64_t kTileBytes = 1 << 14; // by row; half a first-level cache
constexpr int64_t kShortRow = 128; // classes
constexpr int64_t kTaskSize = 1 << 15; // logits
constexpr int64_t kThreadSize = 1 << 17; // logits that repay a thread
constexpr int64_t kEnoughTasks = 128;

} // namespace

Plan::Plan(const Call& call, int size)
    : all_{{0, call.rows}, {0, call.classes}}, threads_(call.threads) {
  int lanes = kVectorBytes / size, max_band = kColumns * lanes;
  Dim inner = call.logits.row_dims.back();
  bool rows_are_closer = inner.stride != 0 && inner.size >= 8 &&
      std::abs(inner.stride) < std::abs(call.logits.class_stride);
  bool are_short = call.classes <= kShortRow &&
      call.rows >= std::min<int64_t>(call.classes, lanes);

  by_row = rows_are_closer || are_short;
  if (by_row) {
    // A tile reads long runs of memory: a full band wide, or of whole rows.
    tile_classes = rows_are_closer && call.classes > 32 ? 16 : call.classes;
    int64_t columns = kTileBytes / kVectorBytes / tile_classes;
    band = tile_rows = std::min<int64_t>(columns * lanes, max_band);
  } else {
    tile_rows = 1;
    tile_classes = 64 * lanes;
    band = std::clamp<int64_t>(kTaskSize / call.classes, 1, max_band);
  }
  band = std::min(band, call.rows);
  bands = all_.rows.pieces(band);
  int64_t most =
      std::min(kEnoughTasks / bands, band * call.classes / kTaskSize);
  // A multiple of 64 classes, so that chunks do not share cache lines.
  chunk_ = 64 * all_.classes.pieces(64 * std::max<int64_t>(most, 1));
  chunks = all_.classes.pieces(chunk_);
}

void Plan::run(const std::function<void(Range)>& work) const {
  Range tasks{0, bands * chunks};
  int64_t worthwhile = all_.rows.size() * all_.classes.size() / kThreadSize;
  int threads = std::min<int64_t>({threads_, worthwhile, tasks.size()});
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

} // namespace xent
