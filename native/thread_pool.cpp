#include "thread_pool.h"

namespace firstword {
namespace {

// After a few microseconds it yields, as the thread that it waits for may need this core.
void spin(int round) {
    if (round > 256) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

constexpr int kSpinsBeforeSleep = 2048;

}  // namespace

ThreadPool::ThreadPool(int threads) : ranges_(threads) {
    for (int thread = 1; thread < threads; ++thread) {
        workers_.emplace_back(&ThreadPool::work, this, thread);
    }
}

ThreadPool::~ThreadPool() {
    stopping_ = true;
    run(0);
    for (std::thread& worker : workers_) worker.join();
}

bool ThreadPool::TaskRange::take(bool from_front, int& task) {
    uint64_t seen = bounds.load(std::memory_order_relaxed);
    while (true) {
        const auto next = static_cast<uint32_t>(seen), end = static_cast<uint32_t>(seen >> 32);
        if (next == end) return false;
        task = static_cast<int>(from_front ? next : end - 1);
        const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
        if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) return true;
    }
}

void ThreadPool::run(int tasks) {
    unfinished_.store(tasks, std::memory_order_relaxed);
    for (uint64_t thread = 0; thread < ranges_.size(); ++thread) {
        const uint64_t begin = tasks * thread / size(), end = tasks * (thread + 1) / size();
        ranges_[thread].bounds.store(end << 32 | begin, std::memory_order_release);
    }
    resting_.store(false, std::memory_order_relaxed);
    ++loops_;
    if (sleepers_ > 0) {
        {
            // Once the mutex is free, each worker is either waiting or has yet to check loops_.
            std::lock_guard lock(mutex_);
        }
        wake_.notify_all();
    }
    take_tasks(0);
    for (int round = 0; unfinished_.load(std::memory_order_acquire) > 0; ++round) spin(round);
}

// body_ is valid whenever a task could be taken, because run() waits for that task.
void ThreadPool::take_tasks(int thread) {
    int finished = 0;
    for (int distance = 0; distance < size(); ++distance) {
        TaskRange& range = ranges_[(thread + distance) % size()];
        for (int task; range.take(distance == 0, task); ++finished) call_(body_, task);
    }
    if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void ThreadPool::work(int thread) {
    while (true) {
        const uint64_t seen = loops_;
        if (stopping_) return;
        take_tasks(thread);
        await_loop_after(seen);
    }
}

void ThreadPool::await_loop_after(uint64_t seen) {
    for (int round = 0; round < kSpinsBeforeSleep; ++round) {
        if (loops_ != seen) return;
        if (resting_.load(std::memory_order_relaxed)) break;
        spin(round);
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, [&] { return loops_ != seen; });
    --sleepers_;
}

}  // namespace firstword
