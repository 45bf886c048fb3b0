/* Kind "precision": dtypes, the loss scale, and what an overflow does. */
#ifndef DRAWBAR_ABI_PRECISION_H
#define DRAWBAR_ABI_PRECISION_H

#include "plugin.h"

/* The dtypes of training. Each is DRAWBAR_FP32, DRAWBAR_BF16 or DRAWBAR_FP16. Master weights are always fp32. */
typedef struct drawbar_types {
  size_t struct_size;
  drawbar_type weight;       /* weights are stored and sent in it, and gradients are rounded to it */
  drawbar_type compute;      /* the model's tensors: `weight`, or fp32 holding rounded values */
  drawbar_type accumulation; /* gradients are summed over micro-batches in it */
  drawbar_type reduction;    /* gradients are reduced between ranks in it */
} drawbar_types;

typedef struct drawbar_precision {
  size_t struct_size;

  /* Fills `types` for a model on `device`. */
  drawbar_status (*choose_types)(void* instance, drawbar_device device, drawbar_types* types);

  /* Returns the loss scale for the coming step, which must be positive and finite. */
  double (*loss_scale)(void* instance);

  /* Called once a step, with the same `overflow` (any inf or NaN in the gradients) on every rank. Sets `skip`, and
   * updates the loss scale. A failure ends the run. */
  drawbar_status (*judge_step)(void* instance, int32_t overflow, int32_t* skip);

  /* The instance's whole state is `state_count` finite numbers in the host's array. Checkpoints store them, so a later
   * version of the plugin may only append. When an older checkpoint lacks some, the host takes those from `save`. */
  int64_t state_count;
  void (*save)(void* instance, double* state);
  drawbar_status (*load)(void* instance, const double* state);
} drawbar_precision;

#endif
