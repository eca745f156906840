/* Runs a list of steps on a pool of threads. `native.py` has the same layouts. */
#pragma once
#include "crosstune.h"

#define MOST_THREADS 1024

/* Each thread notes its own, since any of them may be descheduled while the others go on. */
typedef struct {
  int64_t end_ns, busy_ns;
} Times;

typedef struct {
  const crosstune_step *steps;
  int64_t count;
  char *const *regions;
  char *local; /* Thread t's scratch memory starts at t * local_bytes. */
  int64_t local_bytes;
  int32_t *status; /* One word per step, which a kernel sets on a bad index. */
  Times *times;    /* Optional: per thread, an entry for the run's start and one per step. */
} Run;

typedef struct Pool Pool;

/* `size` counts the caller. NULL if the threads cannot be started. */
Pool *crosstune_create(int64_t size);

/* In the child of a fork it only frees the memory. */
void crosstune_destroy(Pool *pool);

/* One call at a time per pool. Returns the first step that set its status word, or -1. */
int64_t crosstune_run(Pool *pool, const Run *run);

/* Its workers stop spinning, until the next run. */
void crosstune_rest(Pool *pool);
