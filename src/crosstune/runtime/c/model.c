/* The loader. A model is one copy of the weights, and a context for each stream: the memory that a
 * run writes to. A call borrows a context, and the process lends it threads. */
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"
#include "memory.h"
#include "process.h"

#define PROCESS (*crosstune_process_1)
#define PAGE 4096
#define FAIL(status, text) (*message = text, CROSSTUNE_##status)

enum { WEIGHTS, ARENA, FIRST_INPUT }; /* A run's regions. The outputs follow the inputs. */

typedef struct Context {
  struct Context *next_idle;
  int64_t threads; /* 0 until it has joined the process's. */
  Memory memory;
  Run run;
  char **regions;
} Context;

typedef struct Waiter {
  struct Waiter *next;
  Context *context;
  sem_t served;
} Waiter;

struct crosstune_model {
  const crosstune_plan *plan;
  Memory weights;
  int64_t threads, streams;
  /* The process's lock guards these. */
  int64_t forks;
  Context *idle;
  Waiter *first, *last;
  Context contexts[];
};

static const char *lacks(const crosstune_plan *plan) {
  const char *const *flag = plan->needs->flags;
  while (*flag && cpu_has(*flag)) flag++;
  return *flag;
}

static int64_t whole_pages(int64_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

static int64_t make_context(crosstune_model *model, Context *context, int64_t threads,
                            const char **message) {
  const crosstune_plan *plan = model->plan;
  int64_t steps = 0, regions = FIRST_INPUT + plan->variants->input_count + plan->variants->output_count;
  for (int64_t n = 0; n < plan->variant_count; n++)
    if (plan->variants[n].step_count > steps) steps = plan->variants[n].step_count;
  int64_t arena = whole_pages(plan->arena_bytes), local = whole_pages(plan->local_bytes) + PAGE;
  context->memory = allocate(arena + threads * local + regions * sizeof(char *) + steps * sizeof(int32_t));
  char *start = context->memory.start;
  if (!start) return FAIL(NO_RESOURCES, "there is no memory for the activations");
  context->regions = (char **)(start + arena + threads * local);
  context->regions[WEIGHTS] = model->weights.start, context->regions[ARENA] = start;
  context->run = (Run){.regions = context->regions, .local = start + arena, .local_bytes = local,
                       .status = (int32_t *)(context->regions + regions)};
  if (!PROCESS.join(threads)) return FAIL(NO_RESOURCES, "the threads cannot be started");
  context->threads = threads;
  return CROSSTUNE_OK;
}

static void close_model(crosstune_model *model) {
  for (Context *context = model->contexts; context < model->contexts + model->streams; context++) {
    if (context->threads) PROCESS.leave(context->threads);
    release(context->memory);
  }
  release(model->weights);
  free(model);
}

static int64_t open_model(const crosstune_plan *plan, const char *path, int64_t offset,
                          int64_t threads, int64_t streams, int64_t shared,
                          crosstune_model **opened, const char **message) {
  if (threads < 0 || threads > MOST_THREADS || streams < 0 || streams > MOST_THREADS)
    return FAIL(BAD_ARGUMENT, "threads and streams must be from 0 to 1024");
  if (offset < 0 || (shared && offset % 64))
    return FAIL(BAD_ARGUMENT, "the offset is negative, or is to be mapped and is no multiple of 64");
  if (lacks(plan)) return FAIL(WRONG_CPU, "this CPU lacks instructions that the model needs");
  if (plan->needs->load_kernels && !plan->needs->load_kernels())
    return FAIL(NO_RESOURCES, "the model's kernels cannot be loaded");
  streams += !streams;
  if (!threads && (threads = usable_cores()) > streams * plan->threads) threads = streams * plan->threads;
  threads = threads < streams ? streams : threads > MOST_THREADS ? MOST_THREADS : threads;
  crosstune_model *model = calloc(1, sizeof *model + streams * sizeof(Context));
  if (!model) return FAIL(NO_RESOURCES, "there is no memory");
  model->plan = plan, model->threads = threads, model->streams = streams, model->forks = -1;
  int64_t status = load_weights(plan, path, offset, shared != 0, &model->weights, message);
  for (int64_t n = 0; n < streams && !status; n++)
    status = make_context(model, &model->contexts[n], (threads + streams - 1 - n) / streams, message);
  if (status) close_model(model);
  *opened = status ? NULL : model;
  return status;
}

static Context *borrow(crosstune_model *model) {
  int64_t forks = PROCESS.lock();
  if (model->forks != forks) { /* The first call in this process. No earlier one will ever end. */
    model->forks = forks, model->idle = NULL, model->first = NULL;
    for (int64_t n = model->streams; n--; model->idle = &model->contexts[n])
      model->contexts[n].next_idle = model->idle;
  }
  Waiter self = {.context = model->idle};
  int waits = !self.context;
  if (waits) {
    sem_init(&self.served, 0, 0);
    *(model->first ? &model->last->next : &model->first) = &self;
    model->last = &self;
  } else {
    model->idle = self.context->next_idle;
  }
  PROCESS.unlock();
  while (waits && sem_wait(&self.served)) continue; /* A signal came. */
  return self.context;
}

/* Straight to the longest waiter, whom a quick caller would otherwise pass for ever. */
static void give_back(crosstune_model *model, Context *context) {
  PROCESS.lock();
  Waiter *waiter = model->first;
  if (waiter)
    model->first = waiter->next, waiter->context = context;
  else
    context->next_idle = model->idle, model->idle = context;
  PROCESS.unlock();
  if (waiter) sem_post(&waiter->served);
}

static int64_t check_tensors(const crosstune_tensor *tensors, int64_t count, const void *const *data,
                             const char **message) {
  for (int64_t n = 0; n < count; n++) {
    if (!data || (!data[n] && tensors[n].bytes)) return FAIL(BAD_ARGUMENT, "a tensor is NULL");
    if (tensors[n].fixed && memcmp(tensors[n].fixed, data[n], tensors[n].bytes))
      return FAIL(BAD_INPUT, "an input that decides a shape has other values than in tuning");
  }
  return CROSSTUNE_OK;
}

static int64_t run_steps(crosstune_model *model, int64_t number, const void *const *inputs,
                         void *const *outputs, const char **message, int64_t first, int64_t stop,
                         Times *times) {
  if (number < 0 || number >= model->plan->variant_count)
    return FAIL(BAD_ARGUMENT, "the model has no such variant");
  const crosstune_variant *variant = &model->plan->variants[number];
  int64_t status = check_tensors(variant->inputs, variant->input_count, inputs, message);
  if (!status)
    status = check_tensors(variant->outputs, variant->output_count, (const void *const *)outputs, message);
  if (status) return status;

  Context *context = borrow(model);
  char **region = context->regions + FIRST_INPUT;
  for (int64_t n = 0; n < variant->input_count; n++) *region++ = (char *)inputs[n];
  for (int64_t n = 0; n < variant->output_count; n++) *region++ = outputs[n];
  context->run.steps = variant->steps + first, context->run.times = times;
  context->run.count = (stop < variant->step_count ? stop : variant->step_count) - first;
  int64_t failed = PROCESS.run(context->threads, &context->run);
  give_back(model, context);
  if (failed == NO_THREADS) return FAIL(NO_RESOURCES, "the threads cannot be started");
  return failed < 0 ? CROSSTUNE_OK : FAIL(BAD_INPUT, variant->step_errors[first + failed]);
}

static int64_t run_model(crosstune_model *model, int64_t variant, const void *const *inputs,
                         void *const *outputs, const char **message) {
  return run_steps(model, variant, inputs, outputs, message, 0, INT64_MAX, NULL);
}

/* For crosstune's own profile and check, on a model of one stream: a run of only the steps from
 * `first` to `stop`. `times` is a Run's. `regions` gets the addresses of the weights and the arena. */
EXPORTED int64_t crosstune_model_trace(crosstune_model *model, int64_t variant,
                                       const void *const *inputs, void *const *outputs,
                                       const char **message, int64_t first, int64_t stop,
                                       Times *times, char **regions) {
  memcpy(regions, model->contexts->regions, FIRST_INPUT * sizeof *regions);
  return run_steps(model, variant, inputs, outputs, message, first, stop, times);
}

static int64_t threads_of(const crosstune_model *model) { return model->threads; }

const struct crosstune_loader loader = {lacks, open_model, run_model, threads_of, close_model};
