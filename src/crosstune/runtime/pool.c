/* Runs a list of steps on a pool of threads. Every artifact carries its own copy.
 *
 * The workers join a run once, not once per kernel. Each thread owns an equal range of every
 * step's tasks, which keeps its data in its own cache, and takes from the far end of another's
 * range when it has finished. A step ends when its tasks are done, not when every thread has
 * arrived, so a worker that is asleep, descheduled or lost in a fork holds nothing up.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#ifdef __aarch64__
#define FLUSH_DENORMALS (1 << 24)
static uint64_t float_mode(void) {
  uint64_t mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
static void rest(void) { __asm__ volatile("isb"); } /* On most cores `yield` takes no time. */
#else
#include <xmmintrin.h>
#define FLUSH_DENORMALS 0x8040
static uint64_t float_mode(void) { return _mm_getcsr(); }
static void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
static void rest(void) { _mm_pause(); }
#endif

#define MOST_POINTERS 64
#define SPIN_NS 2000000 /* How long an idle worker stays awake for the next run. */
#define OWN_LINE _Alignas(128)

typedef struct {
  int64_t region, offset; /* In bytes from the start of one of the run's regions. */
} Address;

typedef struct {
  void (*function)(int64_t task, void **pointers);
  int64_t tasks, count;
  const Address *addresses; /* The shared scratch, the output and the inputs. */
} Step;

/* Each thread notes its own, since any of them may be descheduled while the others go on. */
typedef struct {
  int64_t end_ns, busy_ns;
} Times;

typedef struct {
  const Step *steps;
  int64_t count;
  char *const *regions;
  char *local; /* Thread t's scratch memory starts at t * local_bytes. */
  int64_t local_bytes;
  int32_t *status; /* One word per step, which a kernel sets on a bad index. */
  Times *times;    /* Optional: per thread, an entry for the run's start and one per step. */
} Run;

typedef struct Pool Pool;

typedef struct {
  /* The step that the range belongs to, and the tasks taken from its front and its back. */
  OWN_LINE _Atomic uint64_t cursor;
  OWN_LINE atomic_int asleep;
  sem_t wake;
  pthread_t handle;
  Pool *pool;
} Thread;

struct Pool {
  int64_t size;
  pid_t owner;
  Run run;
  uint32_t ticket;                /* Steps in all earlier runs. */
  OWN_LINE _Atomic uint64_t gate; /* Odd while a run is open; it only grows. */
  atomic_int stopping;
  OWN_LINE atomic_int inside;    /* Workers that may be reading `run`. */
  OWN_LINE _Atomic int64_t done; /* Tasks finished in this run. */
  Thread threads[];
};

static int64_t now_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000LL + t.tv_nsec;
}

/* Yields now and then, in case the thread that it waits for shares this core. */
static void relax(unsigned *spins) {
  if (++*spins % 1024)
    rest();
  else
    sched_yield();
}

/* One task from a thread's range, or -1 if none is left. */
static int64_t claim(Pool *pool, int64_t owner, uint32_t ticket, int64_t tasks, int from_back) {
  int64_t first = (owner * tasks + pool->size - 1) / pool->size;
  int64_t stop = ((owner + 1) * tasks + pool->size - 1) / pool->size;
  if (first == stop) return -1;
  _Atomic uint64_t *cursor = &pool->threads[owner].cursor;
  uint64_t seen = atomic_load_explicit(cursor, memory_order_relaxed);
  for (;;) {
    int32_t age = (int32_t)(ticket - (uint32_t)(seen >> 32));
    if (age < 0) return -1;
    uint64_t state = age ? (uint64_t)ticket << 32 : seen;
    int64_t front = state >> 16 & 0xffff, back = state & 0xffff;
    if (first + front + back >= stop) return -1;
    if (atomic_compare_exchange_weak(cursor, &seen, state + (from_back ? 1 : 1 << 16)))
      return from_back ? stop - 1 - back : first + front;
  }
}

static void take_part(Pool *pool, int64_t me) {
  const Run *run = &pool->run;
  void *pointers[MOST_POINTERS];
  Times *times = run->times ? run->times + me * (run->count + 1) + 1 : NULL;
  int64_t target = 0;
  pointers[1] = run->local + me * run->local_bytes;
  for (int64_t i = 0; i < run->count; i++) {
    const Step *step = &run->steps[i];
    pointers[0] = &run->status[i];
    for (int64_t j = 0; j < step->count; j++)
      pointers[2 + j] = run->regions[step->addresses[j].region] + step->addresses[j].offset;
    /* A lone task stays with the calling thread, and costs no traffic between cores. */
    int64_t ranges = step->tasks > 1 ? pool->size : me == 0;
    for (int64_t n = 0; n < ranges; n++) {
      int64_t task, finished = 0, start = times ? now_ns() : 0;
      while ((task = claim(pool, (me + n) % pool->size, pool->ticket + i + 1, step->tasks, n)) >= 0)
        step->function(task, pointers), finished++;
      if (!finished) continue;
      if (times) {
        times[i].end_ns = now_ns();
        times[i].busy_ns += times[i].end_ns - start;
      }
      if (atomic_fetch_add(&pool->done, finished) + finished == target + step->tasks) break;
    }
    target += step->tasks;
    for (unsigned spins = 0; atomic_load(&pool->done) < target;) relax(&spins);
  }
}

static void *work(void *argument) {
  Thread *self = argument;
  Pool *pool = self->pool;
  set_float_mode(float_mode() | FLUSH_DENORMALS);
  uint64_t served = 0;
  int64_t idle_since = 0;
  for (unsigned spins = 0; !atomic_load(&pool->stopping); relax(&spins)) {
    uint64_t gate = atomic_load(&pool->gate);
    if (gate % 2 && gate != served) {
      atomic_fetch_add(&pool->inside, 1);
      if (atomic_load(&pool->gate) == gate) take_part(pool, self - pool->threads);
      atomic_fetch_sub(&pool->inside, 1);
      served = gate;
      idle_since = now_ns();
    } else if (spins % 64 == 0 && now_ns() - idle_since > SPIN_NS) {
      atomic_store(&self->asleep, 1);
      if (atomic_load(&pool->gate) == gate) sem_wait(&self->wake);
      atomic_store(&self->asleep, 0);
      idle_since = now_ns();
    }
  }
  return NULL;
}

void crosstune_destroy(Pool *pool) {
  atomic_store(&pool->stopping, 1);
  for (int64_t t = 1; t < pool->size && pool->owner == getpid(); t++) {
    sem_post(&pool->threads[t].wake);
    pthread_join(pool->threads[t].handle, NULL);
  }
  free(pool);
}

/* NULL if the threads cannot be started. */
Pool *crosstune_create(int64_t size) {
  size_t bytes = sizeof(Pool) + size * sizeof(Thread);
  Pool *pool = aligned_alloc(128, bytes);
  if (!pool) return NULL;
  memset(pool, 0, bytes);
  pool->owner = getpid();
  sigset_t all, before; /* Signals belong to the host program's threads. */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pool->size = 1; pool->size < size; pool->size++) {
    Thread *thread = &pool->threads[pool->size];
    thread->pool = pool;
    sem_init(&thread->wake, 0, 0);
    if (pthread_create(&thread->handle, NULL, work, thread)) break;
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (pool->size == size) return pool;
  crosstune_destroy(pool);
  return NULL;
}

/* One call at a time per pool. Returns the first step that set its status word, or -1. */
int64_t crosstune_run(Pool *pool, const Run *run) {
  uint64_t mode = float_mode();
  set_float_mode(mode | FLUSH_DENORMALS);
  memset(run->status, 0, run->count * sizeof *run->status);
  pool->run = *run;
  atomic_store(&pool->done, 0);
  if (run->times) run->times[0].end_ns = now_ns();
  atomic_fetch_add(&pool->gate, 1);
  for (int64_t t = 1; t < pool->size; t++)
    if (atomic_load(&pool->threads[t].asleep) && atomic_exchange(&pool->threads[t].asleep, 0))
      sem_post(&pool->threads[t].wake);
  take_part(pool, 0);
  atomic_fetch_add(&pool->gate, 1);
  for (unsigned spins = 0; atomic_load(&pool->inside) && pool->owner == getpid();) relax(&spins);
  pool->ticket += run->count;
  set_float_mode(mode);
  for (int64_t i = 0; i < run->count; i++)
    if (run->status[i]) return i;
  return -1;
}
