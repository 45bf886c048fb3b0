/* Kind "scheduler": the learning rate and momentum at a step. */
#ifndef DRAWBAR_ABI_SCHEDULER_H
#define DRAWBAR_ABI_SCHEDULER_H

#include "plugin.h"

/* A query for one parameter group. The output fields initially hold the optimizer's own values. */
typedef struct drawbar_rates {
  size_t struct_size;
  int64_t step; /* the step about to be applied, from 1; skipped steps are not counted */
  int64_t group;
  int64_t group_count;

  double lr;    /* output: the optimizer's "lr" option */
  double beta1; /* output: its "betas" option; NaN, and ignored, if it has none */
  double beta2;
} drawbar_rates;

typedef struct drawbar_scheduler {
  size_t struct_size;

  /* Sets the output fields. They must depend only on `rates` and the options: the host may ask for any step in any
   * order, and a scheduler has no saved state. */
  drawbar_status (*schedule)(void* instance, drawbar_rates* rates);
} drawbar_scheduler;

#endif
