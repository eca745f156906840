// Written by `crosstune export`.
#pragma once
#include "crosstune.h"

#ifdef __cplusplus
extern "C"
#endif
const crosstune_plan *PLAN_SYMBOL(void);

static inline const crosstune_plan *NAME_get_plan(void) { return PLAN_SYMBOL(); }
