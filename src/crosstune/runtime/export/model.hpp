// Written by `crosstune export`.
#pragma once
#include "crosstune.hpp"
#include "NAME.h"

inline const crosstune::Plan &NAME_plan() {
  static const crosstune::Plan plan(PLAN_SYMBOL());
  return plan;
}
