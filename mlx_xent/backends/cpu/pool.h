// Threads that sleep between calls. A new thread often starts on its parent's
// core, which wastes a short call; one that wakes up goes to an idle core.

#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace xent {

class Pool {
 public:
  // Each stream's thread has its own pool, so streams do not wait for each
  // other, and a stream made after a fork starts with live threads.
  static Pool& of_this_thread() {
    thread_local Pool pool;
    return pool;
  }

  // Calls `job` here, and on up to `others` threads that wake before it is
  // done.
  void run(int others, const std::function<void()>& job) {
    grow(others);
    std::unique_lock lock(mutex_);
    job_ = &job;
    openings_ = others;
    lock.unlock();
    posted_.notify_all();
    job();
    lock.lock();
    openings_ = 0;
    finished_.wait(lock, [this] { return busy_ == 0; });
  }

  ~Pool() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    lock.unlock();
    posted_.notify_all();
    for (auto& thread : threads_) {
      thread.join();
    }
  }

 private:
  void grow(size_t size) {
    try {
      while (threads_.size() < size) {
        threads_.emplace_back([this] { serve(); });
      }
    } catch (const std::system_error&) {
      // Out of threads: those that did start take all the work.
    }
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      posted_.wait(lock, [this] { return openings_ > 0 || stopping_; });
      if (stopping_) {
        return;
      }
      --openings_;
      ++busy_;
      lock.unlock();
      (*job_)();
      lock.lock();
      if (--busy_ == 0) {
        finished_.notify_one();
      }
    }
  }

  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  const std::function<void()>* job_ = nullptr;
  int openings_ = 0;
  int busy_ = 0;
  bool stopping_ = false;
};

} // namespace xent
