/* The public functions, which hand each call to the library that its model came from. */
#include "plan.h"

#define LOADER_OF(object) PLAN_OF(object)->loader

static int64_t refuse_null(const char **message) {
  if (message) *message = "an argument is NULL";
  return CROSSTUNE_BAD_ARGUMENT;
}

const char *crosstune_plan_lacks(const crosstune_plan *plan) { return plan->loader->lacks(plan); }

int64_t crosstune_model_open(const crosstune_plan *plan, const char *path, int64_t offset,
                             int64_t threads, int64_t streams, int64_t shared,
                             crosstune_model **model, const char **message) {
  const char *unread;
  if (model) *model = 0;
  if (!plan || !path || !model) return refuse_null(message);
  return plan->loader->open(plan, path, offset, threads, streams, shared, model,
                            message ? message : &unread);
}

int64_t crosstune_model_run(crosstune_model *model, int64_t variant, const void *const *inputs,
                            void *const *outputs, const char **message) {
  const char *unread;
  if (!model) return refuse_null(message);
  return LOADER_OF(model)->run(model, variant, inputs, outputs, message ? message : &unread);
}

int64_t crosstune_plan_output_shapes(const crosstune_plan *plan, const int64_t *shapes,
                                     int64_t *output_shapes, const char **message) {
  const char *unread;
  if (!plan || !shapes || !output_shapes) return refuse_null(message);
  return plan->loader->output_shapes(plan, shapes, output_shapes, message ? message : &unread);
}

int64_t crosstune_model_run_shaped(crosstune_model *model, const int64_t *shapes,
                                   const void *const *inputs, void *const *outputs,
                                   const char **message) {
  const char *unread;
  if (!model || !shapes) return refuse_null(message);
  return LOADER_OF(model)->run_shaped(model, shapes, inputs, outputs, message ? message : &unread);
}

int64_t crosstune_model_threads(const crosstune_model *model) {
  return LOADER_OF(model)->threads(model);
}

void crosstune_model_close(crosstune_model *model) {
  if (model) LOADER_OF(model)->close(model);
}

int64_t crosstune_sequence_open(crosstune_model *model, crosstune_sequence **sequence,
                                const char **message) {
  const char *unread;
  if (sequence) *sequence = 0;
  if (!model || !sequence) return refuse_null(message);
  return LOADER_OF(model)->open_sequence(model, sequence, message ? message : &unread);
}

int64_t crosstune_sequence_extend(crosstune_sequence *sequence, const int64_t *tokens, int64_t count,
                                  int64_t kept, float *logits, const char **message) {
  const char *unread;
  if (!sequence || !tokens || !logits) return refuse_null(message);
  return LOADER_OF(sequence)->extend(sequence, tokens, count, kept, logits, message ? message : &unread);
}

int64_t crosstune_sequence_rewind(crosstune_sequence *sequence, int64_t length, const char **message) {
  const char *unread;
  if (!sequence) return refuse_null(message);
  return LOADER_OF(sequence)->rewind(sequence, length, message ? message : &unread);
}

int64_t crosstune_sequence_length(const crosstune_sequence *sequence) {
  return LOADER_OF(sequence)->length(sequence);
}

void crosstune_sequence_close(crosstune_sequence *sequence) {
  if (sequence) LOADER_OF(sequence)->close_sequence(sequence);
}
