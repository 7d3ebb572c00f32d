/* Runs a rendered kernel. Its buffers come from stdin and go to stdout, followed by the seconds
   that the call took. foreign_render.py defines TYPES, ARGUMENTS, SIZES and THREADS. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

void kernel(TYPES);

struct share {
  int64_t next, end;
  void (*body)(int32_t, void *);
  void *ctx;
  pthread_t thread;
};

static void *work(void *given) {
  struct share *share = given;
  for (int64_t i = share->next; i < share->end; i++) share->body((int32_t)i, share->ctx);
  return 0;
}

/* As in the course, each thread gets one run of consecutive iterations. */
void uir_parallel_for(int32_t n, void (*body)(int32_t, void *), void *ctx) {
  struct share shares[THREADS];
  int64_t count = n < THREADS ? n : THREADS;
  for (int64_t k = 0; k < count; k++) {
    shares[k] = (struct share){n * k / count, n * (k + 1) / count, body, ctx};
    if (pthread_create(&shares[k].thread, 0, work, &shares[k])) exit(3);
  }
  for (int64_t k = 0; k < count; k++) pthread_join(shares[k].thread, 0);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(void) {
  /* Each buffer is a heap block of its own, so the sanitizer sees a step outside it. */
  static const size_t sizes[] = {SIZES};
  enum { COUNT = sizeof sizes / sizeof *sizes - 1 };
  void *buffers[COUNT + 1];
  for (int k = 0; k < COUNT; k++)
    if (!(buffers[k] = malloc(sizes[k])) || fread(buffers[k], 1, sizes[k], stdin) != sizes[k])
      return 3;
  double start = now();
  kernel(ARGUMENTS);
  double seconds = now() - start;
  for (int k = 0; k < COUNT; k++) fwrite(buffers[k], 1, sizes[k], stdout);
  fwrite(&seconds, sizeof seconds, 1, stdout);
}
