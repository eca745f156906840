/* Every library has a copy of this file, and all use that of the first one to be loaded. So models
 * that run in turn find the same threads still awake, and do not spin against each other. */
#define _GNU_SOURCE
#include "process.h"

#include <pthread.h>
#include <stdlib.h>

#include "machine.h"

typedef struct Entry {
  Pool *pool;
  int64_t size;
  struct Entry *next;
} Entry;

/* `pthread_atfork` is this, in a static library that would tie us to the builder's glibc. */
extern int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void), void *);

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static Entry *idle; /* The latest to have run comes first. */
static int64_t users[MOST_THREADS + 1], workers, cores, forks;

static int64_t lock(void) {
  pthread_mutex_lock(&mutex);
  return forks;
}

static void unlock(void) { pthread_mutex_unlock(&mutex); }

static void destroy(Entry *entry) {
  for (Entry *next; entry; entry = next) {
    next = entry->next;
    crosstune_destroy(entry->pool);
    free(entry);
  }
}

static void before_fork(void) { lock(); }

/* No worker came along. The next run starts new ones. */
static void in_child(void) {
  destroy(idle);
  idle = NULL, workers = 0, forks++;
  unlock();
}

static void start(void) {
  cores = usable_cores();
  __register_atfork(before_fork, unlock, in_child, NULL);
}

/* With the lock held. */
static Entry *take_idle(int64_t size) {
  Entry **link = &idle;
  while (*link && (*link)->size != size) link = &(*link)->next;
  Entry *entry = *link;
  if (entry) *link = entry->next;
  return entry;
}

static Entry *borrow(int64_t size) {
  lock();
  Entry *entry = take_idle(size);
  if (!entry) workers += size - 1;
  for (Entry *other = idle; other && workers >= cores; other = other->next)
    if (other->size != size) crosstune_rest(other->pool);
  unlock();
  if (entry) return entry;
  if ((entry = malloc(sizeof *entry))) *entry = (Entry){crosstune_create(size), size, NULL};
  if (entry && entry->pool) return entry;
  free(entry);
  lock(), workers -= size - 1, unlock();
  return NULL;
}

static void give_back(Entry *entry) {
  lock();
  entry->next = idle, idle = entry;
  unlock();
}

static void leave(int64_t size) {
  Entry *unused = NULL;
  lock();
  users[size]--;
  for (Entry *entry; !users[size] && (entry = take_idle(size)); unused = entry)
    entry->next = unused, workers -= size - 1;
  unlock();
  destroy(unused);
}

static int join(int64_t size) {
  pthread_once(&once, start);
  lock(), users[size]++, unlock();
  Entry *entry = borrow(size);
  entry ? give_back(entry) : leave(size);
  return entry != NULL;
}

static int64_t run(int64_t size, const Run *run) {
  Entry *entry = borrow(size);
  if (!entry) return NO_THREADS;
  int64_t failed = crosstune_run(entry->pool, run);
  give_back(entry);
  return failed;
}

static void rest(void) {
  lock();
  for (Entry *entry = idle; entry; entry = entry->next) crosstune_rest(entry->pool);
  unlock();
}

__attribute__((used)) static const Process own = {lock, unlock, join, leave, run, rest};

/* The dynamic loader keeps one of a unique symbol, also among libraries that are opened apart, and
 * never unloads the library that it took it from. C has no word for that. */
__asm__(".pushsection .data.rel.ro, \"aw\"\n.balign 8\n"
        ".type crosstune_process_1, %gnu_unique_object\n.size crosstune_process_1, 8\n"
        "crosstune_process_1: .quad own\n.popsection");
