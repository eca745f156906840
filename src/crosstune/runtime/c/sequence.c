/* A language model's plan is one step, whose kernels append to the caches among its inputs. A
 * sequence owns such caches. They are never read past its length, which changes last. */
#include "sequence.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "formulas.h"
#include "memory.h"

/* The step's inputs, of which the first four have one axis. Two are there only for their length. */
enum { TOKENS, POSITIONS, FIRST_PLACE, KEPT, FIRST_CACHE };

struct crosstune_sequence {
  const crosstune_plan *plan;
  crosstune_model *model;
  _Atomic int64_t length;
  _Atomic pid_t caller; /* The process that is in a call. After a fork, the parent's never ends. */
  Memory caches;
  int64_t *shapes, *positions;
  const void *inputs[];
};

static int64_t spaced(int64_t bytes) { return (bytes + 127) / 128 * 128; }

int64_t open_sequence(crosstune_model *model, crosstune_sequence **opened, const char **message) {
  const crosstune_plan *plan = PLAN_OF(model);
  if (!plan->context) return FAIL(BAD_ARGUMENT, "it is not a language model");
  const crosstune_tensor *inputs = plan->variants->inputs;
  int64_t count = plan->variants->input_count, axes = count_axes(inputs, count), bytes = 0;
  for (int64_t n = FIRST_CACHE; n < count; n++) bytes += spaced(inputs[n].bytes);
  crosstune_sequence *s = calloc(1, sizeof *s + 8 * (count + axes + plan->sizes->last));
  if (!s || !(s->caches = allocate(bytes)).start)
    return free(s), FAIL(NO_RESOURCES, "there is no memory for a cache");
  s->plan = plan, s->model = model;
  s->shapes = (int64_t *)(s->inputs + count), s->positions = s->shapes + axes;
  s->inputs[POSITIONS] = s->inputs[FIRST_PLACE] = s->inputs[KEPT] = s->positions;
  int64_t *extent = s->shapes + FIRST_CACHE;
  char *cache = s->caches.start;
  for (int64_t n = FIRST_CACHE; n < count; cache += spaced(inputs[n++].bytes)) {
    s->inputs[n] = cache;
    for (int64_t axis = 0; axis < inputs[n].rank; axis++) *extent++ = inputs[n].shape[axis];
  }
  *opened = s;
  return CROSSTUNE_OK;
}

static const char BUSY[] = "another thread is using the sequence";

static int enter(crosstune_sequence *s) {
  pid_t own = getpid();
  return atomic_exchange(&s->caller, own) != own;
}

static int64_t leave(crosstune_sequence *s, int64_t status) {
  s->caller = 0;
  return status;
}

static int64_t take_steps(crosstune_sequence *s, const int64_t *tokens, int64_t count, int64_t kept,
                          float *logits, const char **message) {
  int64_t most = s->plan->sizes->last, width = s->plan->variants->outputs->shape[1];
  for (int64_t done = 0, size; done < count; done += size) {
    size = count - done < most ? count - done : most;
    for (int64_t n = 0; n < size; n++) s->positions[n] = s->length + done + n;
    int64_t rows = done + size - (count - kept); /* Of `logits`, once this step is done. */
    s->shapes[TOKENS] = s->shapes[POSITIONS] = size, s->inputs[TOKENS] = tokens + done;
    s->shapes[FIRST_PLACE] = s->length + done + 1;
    s->shapes[KEPT] = rows < 1 ? 1 : rows < size ? rows : size;
    void *to = logits + (rows < size ? 0 : rows - size) * width;
    int64_t status = loader.run_shaped(s->model, s->shapes, s->inputs, &to, message);
    if (status) return status;
  }
  s->length += count;
  return CROSSTUNE_OK;
}

int64_t extend_sequence(crosstune_sequence *s, const int64_t *tokens, int64_t count, int64_t kept,
                        float *logits, const char **message) {
  if (kept < 1 || kept > count) return FAIL(BAD_ARGUMENT, "kept must be from 1 to the count of tokens");
  if (!enter(s)) return FAIL(BAD_ARGUMENT, BUSY);
  if (count > s->plan->context - s->length)
    return leave(s, FAIL(BAD_INPUT, "the tokens do not fit into the context"));
  for (int64_t n = 0; n < count; n++)
    if (tokens[n] < 0 || tokens[n] >= s->plan->vocabulary)
      return leave(s, FAIL(BAD_INPUT, "a token is outside the vocabulary"));
  return leave(s, take_steps(s, tokens, count, kept, logits, message));
}

int64_t rewind_sequence(crosstune_sequence *s, int64_t length, const char **message) {
  if (!enter(s)) return FAIL(BAD_ARGUMENT, BUSY);
  if (length < 0 || length > s->length)
    return leave(s, FAIL(BAD_INPUT, "the length must be from 0 to that of the sequence"));
  s->length = length;
  return leave(s, CROSSTUNE_OK);
}

int64_t length_of(const crosstune_sequence *s) { return s->length; }

void close_sequence(crosstune_sequence *s) {
  release(s->caches);
  free(s);
}
