// The worker threads, which all programs share.
#include <pthread.h>
#include <time.h>

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

#include "program.hpp"

namespace nbkit {
namespace {

// Long enough to bridge the Python between two steps; after that a worker sleeps.
constexpr auto LINGER = std::chrono::microseconds(300);

// A worker that keeps losing its processor to something else holds up the others with the task it
// has taken. They are quicker without it, so it sits out for a while.
constexpr auto SIT_OUT = std::chrono::milliseconds(40);

std::chrono::nanoseconds processor_time() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

class Pool {
 public:
  void run(Program& program) {
    program.reset();
    std::unique_lock<std::mutex> lock(mutex_);
    Index ticket = tickets_++;
    turn_.wait(lock, [&] { return serving_ == ticket; });
    hire(program.threads - 1);
    program_ = &program;
    ++generation_;
    lock.unlock();
    wake_.notify_all();

    program.work(0);
    program.wait();

    lock.lock();
    program_ = nullptr;
    lock.unlock();
    for (int spins = 0; inside_.load(std::memory_order_acquire) > 0;) relax(spins);
    lock.lock();
    ++serving_;
    turn_.notify_all();
  }

 private:
  void hire(int count) {
    try {
      for (; workers_ < count; ++workers_) std::thread(&Pool::serve, this, workers_ + 1).detach();
    } catch (const std::system_error&) {
      // The system allows no more threads. Those that exist take all the tasks.
    }
  }

  void serve(int thread) {
    using Clock = std::chrono::steady_clock;
    int strikes = 0;
    for (Index seen = 0;;) {
      std::unique_lock<std::mutex> lock(mutex_);
      wake_.wait(lock, [&] { return generation_ != seen; });
      seen = generation_;
      Program* program = program_;
      if (!program || thread >= program->threads) continue;
      ++inside_;
      lock.unlock();
      const auto start = Clock::now();
      const auto used = processor_time();
      program->work(thread);
      inside_.fetch_sub(1, std::memory_order_release);
      const auto took = Clock::now() - start;
      const bool crowded = took > std::chrono::milliseconds(1) && 2 * (processor_time() - used) < took;
      strikes = crowded ? strikes + 1 : 0;
      if (strikes >= 2) std::this_thread::sleep_for(SIT_OUT);
      auto until = Clock::now() + LINGER;
      for (int spins = 0; generation_ == seen && Clock::now() < until;) relax(spins);
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_, turn_;
  Program* program_ = nullptr;
  std::atomic<Index> generation_{0};
  std::atomic<int> inside_{0};
  Index tickets_ = 0, serving_ = 0;
  int workers_ = 0;
};

// Never destroyed, as its workers outlive main. A forked child has none of them and starts anew.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

void run(Program& program) {
  if (program.threads > 1) return pool->run(program);
  program.reset();
  program.work(0);
}

}  // namespace nbkit
