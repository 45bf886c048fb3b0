/* Kind "layer": operations with a forward and a backward, which the host runs inside autograd. */
#ifndef DRAWBAR_ABI_LAYER_H
#define DRAWBAR_ABI_LAYER_H

#include "communication.h"

/* A contiguous, row-major tensor. It belongs to the host and lasts for one call. Only a tensor from `make` may be
 * written. */
typedef struct drawbar_tensor {
  size_t struct_size;
  drawbar_buffer buffer;
  const int64_t* shape;
  int64_t dimensions;
  int32_t needs_gradient; /* set for an input in backward; since 1.1, in forward too */
} drawbar_tensor;

/* An entry is NULL where a tensor is absent. */
typedef struct drawbar_tensors {
  const drawbar_tensor* const* items;
  int64_t count;
} drawbar_tensors;

/* The host's own handle for one call. */
typedef struct drawbar_frame drawbar_frame;

/* Functions that a layer may call, only during one of its operations and on that thread. */
typedef struct drawbar_layer_host {
  size_t struct_size;

  /* Allocates an uninitialized tensor. */
  drawbar_status (*make)(drawbar_frame* frame, drawbar_type type, drawbar_device device, const int64_t* shape,
                         int64_t dimensions, const drawbar_tensor** tensor);

  /* Hands over a tensor from `make`: in forward as output `index`, and in backward as the gradient of input `index`.
   * With `rows`, which are distinct, ascending and int64, it is a sparse gradient that holds only those rows. */
  drawbar_status (*give)(drawbar_frame* frame, int64_t index, const drawbar_tensor* tensor, const drawbar_tensor* rows);

  /* In forward: saves a tensor of this call for backward, which finds it in `kept`. */
  drawbar_status (*keep)(drawbar_frame* frame, const drawbar_tensor* tensor);

  /* Runs collectives on the layer's group and the call's stream, and returns when all are done. */
  drawbar_status (*exchange)(drawbar_frame* frame, const drawbar_collective* const* collectives, int64_t count);

  /* Returns random bits from the rank's generator. A layer must use no other source, so that a forward can be
   * recomputed. */
  uint64_t (*random)(drawbar_frame* frame);
} drawbar_layer_host;

typedef struct drawbar_call {
  size_t struct_size;
  const drawbar_layer_host* host;
  drawbar_frame* frame;
  int32_t rank; /* the rank within the layer's group, whose members make the same calls in the same order */
  int32_t size;
  int32_t is_training;
  drawbar_tensors inputs;    /* in backward, only their shapes and types: `data` is NULL */
  drawbar_tensors kept;      /* in backward: the tensors that forward passed to `keep` */
  drawbar_tensors gradients; /* in backward: one for each floating output, and zeros if the output was not used */
  void* stream;              /* the stream for work on device tensors */
} drawbar_call;

/* An instance may serve many forwards before their backwards, so all that backward needs goes through `keep`.
 * Calls come concurrently if the program runs the layer on several threads. */
typedef struct drawbar_operation {
  size_t struct_size;
  const char* name;
  drawbar_status (*forward)(void* instance, const drawbar_call* call);

  /* If it gives no gradient for an input, that gradient is zero. */
  drawbar_status (*backward)(void* instance, const drawbar_call* call);

  /* Outputs a small set of valid fp32 inputs for a group of one rank. `drawbar conform` tests the layer on them. */
  drawbar_status (*sample)(void* instance, const drawbar_call* call);
} drawbar_operation;

typedef struct drawbar_layer {
  size_t struct_size;
  const drawbar_operation* const* operations; /* ends with NULL */
} drawbar_layer;

#endif
