/* What a rendered source and a runtime know of each other. */
#include <stdint.h>

/* Runs iterations begin to end - 1 of a loop. Returns the lowest failed check's code, or -1. */
typedef int uop_task(void *const *args, char *scratch, int64_t begin, int64_t end);

struct uop_host {
  /* Runs iterations 0 to count - 1 on any threads, each thread with scratch of its own. */
  int (*spread)(const struct uop_host *host, uop_task *task, void *const *args, int64_t count);
  char *scratch; /* the calling thread's: uop_scratch_bytes, aligned to 64 */
};

/* Runs kernels start to stop - 1, given a pointer for each of the plan's buffers. With a null host
   it runs them on this thread. Returns like a task, or UOP_NO_MEMORY before running anything. */
int uop_run(void *const *buffers, int64_t start, int64_t stop, const struct uop_host *host);
enum { UOP_NO_MEMORY = -2 };

struct uop_step { int kernel, first_arg; uop_task *task; int64_t count; };
struct uop_table {
  const struct uop_step *steps;
  const int *args;
  int64_t most_args, scratch_bytes;
};
#define UOP_UNUSED __attribute__((unused))
#define UOP_TASK(name) __attribute__((visibility("hidden"))) int name(UOP_UNUSED void *const *args,\
    UOP_UNUSED char *scratch, UOP_UNUSED int64_t begin, UOP_UNUSED int64_t end)
#pragma GCC diagnostic ignored "-Wunused-function" /* the file may be compiled in pieces */
