/* The thread pool. It follows abi.h.

   A loop's iterations are cut into one contiguous share for each thread, so a thread meets the
   same data from kernel to kernel. Each thread claims chunks of its own share, and then of the
   others'. The caller works too, and waits only for workers that have joined: one that is asleep,
   or has lost its core, costs nothing. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

enum {
  MOST_THREADS = 256,
  CHUNKS_PER_SHARE = 8,
  SPIN_NANOSECONDS = 1000000, /* longer than the Python between two steps of a plain loop */
};

/* The state is one word: a job's number, its thread count, whether it may still be joined, and
   how many workers are inside it. */
#define JOB ((uint64_t)1 << 32)
#define THREADS(state) ((int)((state) >> 16 & 0xffff))
#define OPEN ((uint64_t)1 << 15)
#define INSIDE(state) ((state) & (OPEN - 1))

struct pool_host {
  struct uop_host host;
  int64_t threads, scratch_stride;
};

static struct {
  _Alignas(64) _Atomic uint64_t state;
  uop_task *task;
  void *const *args;
  char *scratch;
  int64_t scratch_stride, chunk;
  _Atomic unsigned fault;
  _Alignas(64) atomic_int taken; /* by the one caller that the pool is serving */
  int started;
  struct share { _Alignas(64) _Atomic int64_t next; int64_t end; } shares[MOST_THREADS];
  struct worker {
    _Alignas(64) atomic_int asleep;
    pthread_mutex_t lock;
    pthread_cond_t wake;
  } workers[MOST_THREADS];
} pool;

static void relax(unsigned spins) {
  if (spins % 256 == 0) sched_yield(); /* there may be more threads than cores */
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

static void work(int me, int threads) {
  char *scratch = pool.scratch + me * pool.scratch_stride;
  for (int k = 0; k < threads; k++) {
    struct share *share = &pool.shares[(me + k) % threads];
    while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end) {
      int64_t begin = atomic_fetch_add(&share->next, pool.chunk), end = begin + pool.chunk;
      if (begin >= share->end) break;
      unsigned code = pool.task(pool.args, scratch, begin, end < share->end ? end : share->end);
      for (unsigned lowest = -1; code < lowest;)
        if (atomic_compare_exchange_weak(&pool.fault, &lowest, code)) break;
    }
  }
}

static int invites(uint64_t state, uint64_t last_job, int me) {
  return (state & OPEN) && state / JOB != last_job && me < THREADS(state);
}

/* Spin for a while, and then sleep, until there may be a job to join. */
static void await(uint64_t last_job, int me) {
  int64_t deadline = now() + SPIN_NANOSECONDS;
  for (unsigned spins = 1; spins % 64 || now() < deadline; spins++) {
    if (invites(pool.state, last_job, me)) return;
    relax(spins);
  }
  struct worker *self = &pool.workers[me];
  pthread_mutex_lock(&self->lock);
  self->asleep = 1; /* a caller opens its job and then reads this, so one of us sees the other */
  while (self->asleep && !invites(pool.state, last_job, me))
    pthread_cond_wait(&self->wake, &self->lock);
  self->asleep = 0;
  pthread_mutex_unlock(&self->lock);
}

static void *serve(void *number) {
  int me = (int)(intptr_t)number;
  for (uint64_t last_job = -1;;) {
    uint64_t state = pool.state;
    if (!invites(state, last_job, me)) {
      await(last_job, me);
    } else if (atomic_compare_exchange_weak(&pool.state, &state, state + 1)) {
      last_job = state / JOB;
      work(me, THREADS(state));
      pool.state--;
    }
  }
  return 0;
}

/* Start workers until there are `threads` threads, and return how many there are. */
static int grow(int threads) {
  while (pool.started + 1 < threads) {
    int me = pool.started + 1;
    pthread_mutex_init(&pool.workers[me].lock, 0);
    pthread_cond_init(&pool.workers[me].wake, 0);
    sigset_t all, before; /* signals, Ctrl-C above all, are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int failed = pthread_create(&thread, 0, serve, (void *)(intptr_t)me);
    pthread_sigmask(SIG_SETMASK, &before, 0);
    if (failed) return me;
    pthread_detach(thread);
    pool.started = me;
  }
  return threads;
}

static int spread(const struct uop_host *host, uop_task *task, void *const *args, int64_t count) {
  const struct pool_host *self = (const struct pool_host *)host;
  int64_t wanted = self->threads < count ? self->threads : count;
  if (wanted < 2 || atomic_exchange(&pool.taken, 1)) return task(args, host->scratch, 0, count);

  int threads = grow(wanted < MOST_THREADS ? (int)wanted : MOST_THREADS);
  pool.task = task, pool.args = args;
  pool.scratch = host->scratch, pool.scratch_stride = self->scratch_stride;
  pool.chunk = (count - 1) / (threads * CHUNKS_PER_SHARE) + 1;
  atomic_store_explicit(&pool.fault, -1, memory_order_relaxed);
  for (int k = 0; k < threads; k++) {
    atomic_store_explicit(&pool.shares[k].next, count * k / threads, memory_order_relaxed);
    pool.shares[k].end = count * (k + 1) / threads;
  }
  pool.state = (pool.state / JOB + 1) * JOB | (uint64_t)threads << 16 | OPEN;
  for (struct worker *worker = pool.workers + 1; worker < pool.workers + threads; worker++) {
    if (!worker->asleep) continue;
    pthread_mutex_lock(&worker->lock);
    worker->asleep = 0;
    pthread_mutex_unlock(&worker->lock);
    pthread_cond_signal(&worker->wake);
  }

  work(0, threads);
  pool.state &= ~OPEN;
  for (unsigned spins = 1; INSIDE(pool.state); spins++) relax(spins);
  int fault = (int)pool.fault;
  atomic_store_explicit(&pool.taken, 0, memory_order_release);
  return fault;
}

/* A forked child has no workers, whatever they were doing. It starts its own. */
static void forget_workers(void) { memset(&pool, 0, sizeof pool); }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(0, 0, forget_workers); }
