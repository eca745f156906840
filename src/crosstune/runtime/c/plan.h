/* What a generated plan and the loader know of each other. */
#pragma once
#include "crosstune.h"

#define EXPORTED __attribute__((visibility("default")))

/* In a program that links two libraries, one of them supplies the public functions for both. So
 * those only pass the call on through this table. Add to its end, and never change an entry. */
struct crosstune_loader {
  __typeof__(crosstune_plan_lacks) *lacks;
  __typeof__(crosstune_model_open) *open;
  __typeof__(crosstune_model_run) *run;
  __typeof__(crosstune_model_threads) *threads;
  __typeof__(crosstune_model_close) *close;
};

struct crosstune_needs {
  const char *const *flags; /* The CPU's, as Linux names them. NULL ends the list. */
  uint64_t sums[2];         /* The weights' checksum. */
  int (*load_kernels)(void); /* If they are in another library. It gives 0 on failure. */
};

extern const struct crosstune_loader loader;

/* For a version 1 file's export. Loads the library in `code`, and looks each of `names` up. */
int load_embedded(const char *code, int64_t bytes, const char *const *names, void **functions);
