#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace firstword {

// Runs the hundreds of short parallel loops of a step.
//
// Work stealing: each thread starts on its own range of tasks, which keeps its memory reads
// sequential, and then steals from the end of the others'. A loop ends when its tasks do, so a
// descheduled thread delays only the task that it is running.
class ThreadPool {
  public:
    explicit ThreadPool(int threads);
    ~ThreadPool();

    int size() const { return static_cast<int>(ranges_.size()); }

    // Calls body(task) for each task in [0, tasks), on the calling thread too. Body must not throw.
    template <class Body>
    void for_each(int tasks, const Body& body) {
        if (tasks <= 1 || size() == 1) {
            for (int task = 0; task < tasks; ++task) body(task);
            return;
        }
        body_ = &body;
        call_ = [](const void* erased, int task) { (*static_cast<const Body*>(erased))(task); };
        run(tasks);
    }

    // Workers spin between loops. This sends them to sleep until the next one.
    void rest() { resting_.store(true, std::memory_order_relaxed); }

  private:
    struct alignas(128) TaskRange {
        std::atomic<uint64_t> bounds{0};  // end << 32 | next
        bool take(bool from_front, int& task);
    };

    void run(int tasks);
    void take_tasks(int thread);
    void work(int thread);
    void await_loop_after(uint64_t seen);

    std::vector<TaskRange> ranges_;
    const void* body_ = nullptr;
    void (*call_)(const void*, int) = nullptr;
    alignas(128) std::atomic<int> unfinished_{0};
    alignas(128) std::atomic<uint64_t> loops_{0};
    std::atomic<bool> resting_{true}, stopping_{false};
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable wake_;
    std::vector<std::thread> workers_;
};

}  // namespace firstword
