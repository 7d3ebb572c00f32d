/* What two threads of this machine can do at best: prints GFLOP/s, and GB/s read from memory. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifdef __AVX512F__
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float vec __attribute__((vector_size(BYTES)));
enum { STEPS = 1 << 24, CHAINS = 12, HALF = 256 << 20, STREAMS = 4, REPEATS = 10 };
static volatile float sink = 1;

static void *multiply(void *unused) {
  vec sums[CHAINS], a = (vec){0} + sink * 0.5f, b = a + 1;
  for (int c = 0; c < CHAINS; c++) sums[c] = a + (float)c;
  for (int k = 0; k < STEPS; k++) {
#pragma GCC unroll 12
    for (int c = 0; c < CHAINS; c++) sums[c] = sums[c] * a + b;
  }
  for (int c = 0; c < CHAINS; c++) sink = sums[c][0];
  return unused;
}

static void *stream(void *memory) {
  vec sums[STREAMS] = {0}, *data = memory;
  size_t length = HALF / BYTES / STREAMS;
  for (size_t k = 0; k < length; k++) {
#pragma GCC unroll 4
    for (int s = 0; s < STREAMS; s++) sums[s] += data[s * length + k];
  }
  for (int s = 0; s < STREAMS; s++) sink = sums[s][0] + 1;
  return 0;
}

static double best_seconds(void *(*work)(void *), char *memory) {
  double best = 1e9;
  for (int repeat = 0; repeat < REPEATS; repeat++) {
    struct timespec start, stop;
    pthread_t other;
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (pthread_create(&other, 0, work, memory + HALF)) exit(1);
    work(memory);
    pthread_join(other, 0);
    clock_gettime(CLOCK_MONOTONIC, &stop);
    double seconds = stop.tv_sec - start.tv_sec + (stop.tv_nsec - start.tv_nsec) * 1e-9;
    if (seconds < best) best = seconds;
  }
  return best;
}

int main(void) {
  char *memory = aligned_alloc(4096, 2 * (size_t)HALF);
  if (!memory) return 1;
  memset(memory, 1 << 5, 2 * (size_t)HALF);
  printf("%.1f %.1f\n", 2.0 * STEPS * CHAINS * BYTES / 2 / best_seconds(multiply, memory) / 1e9,
         2.0 * HALF / best_seconds(stream, memory) / 1e9);
  return 0;
}
