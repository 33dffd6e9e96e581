// Prints this CPU's peak of 8-bit multiply-adds a second: a bare loop of its best vector
// instructions, on registers alone. Usage: peak THREADS. It is for x86, built with -march=native.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512BW__)
#define V(n) "%%zmm" #n
constexpr int kBytes = 64;
#else
#define V(n) "%%ymm" #n
constexpr int kBytes = 32;
#endif

#if defined(__AVX512VNNI__)
#define STEP(n) "vpdpbusd " V(12) "," V(13) "," V(n) ";"
#elif defined(__AVXVNNI__)
#define STEP(n) "%{vex%} vpdpbusd " V(12) "," V(13) "," V(n) ";"
#else  // without ever widening the sums, which real work must do
#define STEP(n) "vpmaddubsw " V(12) "," V(13) "," V(14) "; vpaddw " V(14) "," V(n) "," V(n) ";"
#endif

constexpr long kRounds = 40'000'000;

void multiply() {
    for (long round = 0; round < kRounds; ++round) {
        asm volatile(STEP(0) STEP(1) STEP(2) STEP(3) STEP(4) STEP(5) STEP(6) STEP(7) STEP(8) STEP(9)
                         STEP(10) STEP(11)::);
    }
}

int main(int, char** arguments) {
    const int count = std::atoi(arguments[1]);
    const auto began = std::chrono::steady_clock::now();
    std::vector<std::thread> threads;
    for (int i = 0; i < count; ++i) threads.emplace_back(multiply);
    for (std::thread& thread : threads) thread.join();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - began;
    std::printf("%.0f\n", 12.0 * kBytes * kRounds * count / elapsed.count());
}
