// How threads share a job, so that none waits for a thread that has lost its core and holds no work.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "runtime/runtime.h"

namespace ferrum {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr int FALSE_SHARING_BYTES = 128;  // processors fetch cache lines in pairs
constexpr int MAX_THREADS = 256;

// Each thread works through its own share of the tasks, then helps with the others', so a slow core delays nobody.
struct Job {
  static constexpr Int CLAIMED_PARTS = 4;
  struct alignas(FALSE_SHARING_BYTES) Share {
    Int next, end;
  };

  void (*task)(const void*, Int);
  const void* context;
  int count;
  Share shares[MAX_THREADS];

  void work(Int first) {
    for (int turn = 0; turn < count; ++turn) {
      Share& share = shares[(first + turn) % count];
      for (Int left; (left = share.end - __atomic_load_n(&share.next, __ATOMIC_RELAXED)) > 0;) {
        // A claim stalls the core until its writes are done, so it takes a part of what is left at once.
        const Int size = 1 + left / CLAIMED_PARTS, start = __atomic_fetch_add(&share.next, size, __ATOMIC_RELAXED);
        for (Int index = start; index < std::min(start + size, share.end); ++index) task(context, index);
      }
    }
  }
};

// A number that threads wait on. They spin, then yield, then sleep: only an idle core makes the system move the
// awaited thread there.
class alignas(FALSE_SHARING_BYTES) Signal {
 public:
  Int value() const { return value_; }

  void add(Int change) {
    value_ += change;
    if (sleepers_ == 0) return;
    mutex_.lock(), mutex_.unlock();  // a sleeper is then either before its check or in its wait
    changed_.notify_all();
  }

  template <class Condition>
  void wait_until(Condition holds) {
    for (int spins = 0; spins < SPINS; ++spins) {
      if (holds(value_)) return;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
    for (const auto end = Clock::now() + YIELDING; Clock::now() < end; std::this_thread::yield()) {
      if (holds(value_)) return;
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, [&] { return holds(value_); });
    --sleepers_;
  }

 private:
  static constexpr int SPINS = 2000;
  static constexpr auto YIELDING = 200us;
  std::atomic<Int> value_ = 0;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
};

// One thread leads, and opens one job after another. A job waits only for the helpers that joined it.
class Team {
 public:
  void run(Job& job) {
    job_ = &job;
    phase_.add(1);
    job.work(0);
    phase_.add(1);
    joined_.wait_until([](Int count) { return count == 0; });
  }

  void help(Int thread) {
    for (Int seen = 0;;) {
      phase_.wait_until([&](Int phase) { return phase != seen; });
      if ((seen = phase_.value()) < 0) return;
      if (seen % 2 == 0) continue;
      joined_.add(1);
      if (phase_.value() == seen && thread < job_->count) job_->work(thread);
      joined_.add(-1);
    }
  }

  void dismiss() { phase_.add(INT64_MIN); }

 private:
  Signal phase_;  // odd while a job is open, and negative at the end
  Signal joined_;
  Job* job_ = nullptr;
};

// Tells from the time lost in gathering torch's threads whether other programs keep taking their cores.
class Contention {
 public:
  static constexpr Clock::duration WAKING = 500us;  // a thread that has a core wakes sooner

  bool is_high() const { return Clock::now() < high_until_; }

  void note(Clock::time_point now, Clock::duration lost) {
    const auto counted = lost < WAKING ? Clock::duration{} : std::min<Clock::duration>(lost, LIMIT / 2);
    excess_ = std::max(excess_ + counted - (now - noted_) / TOLERATED_PARTS, counted);
    noted_ = now;
    if (excess_ <= LIMIT) return;
    excess_ = LIMIT;  // so that one more long wait will do
    noted_ = high_until_ = now + RESPITE;
  }

 private:
  // Contention is high for a RESPITE once the waits pass one part in TOLERATED_PARTS of all time by LIMIT.
  static constexpr Clock::duration LIMIT = 10ms, RESPITE = 1s;
  static constexpr int TOLERATED_PARTS = 8;
  Clock::duration excess_{};
  Clock::time_point noted_{}, high_until_{};
};

}  // namespace ferrum
