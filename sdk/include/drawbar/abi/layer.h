/* Kind "layer": operations with a forward and a backward, which the host runs inside autograd. */
#ifndef DRAWBAR_ABI_LAYER_H
#define DRAWBAR_ABI_LAYER_H

#include "communication.h"

/* Contiguous and row-major. It belongs to the host and lasts for one call. Only one from `make` may be written. */
typedef struct drawbar_tensor {
  size_t struct_size;
  drawbar_buffer buffer;
  const int64_t* shape;
  int64_t dimensions;
  int32_t needs_gradient; /* of an input, in backward; since 1.1, in forward too */
} drawbar_tensor;

/* An entry is NULL where a tensor is absent. */
typedef struct drawbar_tensors {
  const drawbar_tensor* const* items;
  int64_t count;
} drawbar_tensors;

/* The host's own handle for one call. */
typedef struct drawbar_frame drawbar_frame;

/* Called only from within a call, on its thread. */
typedef struct drawbar_layer_host {
  size_t struct_size;

  /* A new tensor of undefined content. */
  drawbar_status (*make)(drawbar_frame* frame, drawbar_type type, drawbar_device device, const int64_t* shape,
                         int64_t dimensions, const drawbar_tensor** tensor);

  /* Hands over a tensor from `make`: in forward as output `index`, and in backward as the gradient of input `index`.
   * With `rows`, which are distinct, ascending and int64, it is a sparse gradient that holds only those rows. */
  drawbar_status (*give)(drawbar_frame* frame, int64_t index, const drawbar_tensor* tensor, const drawbar_tensor* rows);

  /* In forward: appends a tensor of this call to those that backward gets as `kept`. */
  drawbar_status (*keep)(drawbar_frame* frame, const drawbar_tensor* tensor);

  /* Runs collectives on the layer's group and the call's stream, and returns when all are done. */
  drawbar_status (*exchange)(drawbar_frame* frame, const drawbar_collective* const* collectives, int64_t count);

  /* Random bits from the rank's generator. A layer has no other randomness, so that a forward can be replayed. */
  uint64_t (*random)(drawbar_frame* frame);
} drawbar_layer_host;

typedef struct drawbar_call {
  size_t struct_size;
  const drawbar_layer_host* host;
  drawbar_frame* frame;
  int32_t rank; /* in the layer's group, whose members make the same calls in the same order */
  int32_t size;
  int32_t is_training;
  drawbar_tensors inputs;    /* in backward, only their shapes and types: `data` is NULL */
  drawbar_tensors kept;      /* in backward */
  drawbar_tensors gradients; /* in backward: one for each floating output, and zeros if the output was not used */
  void* stream;              /* for the tensors on a device */
} drawbar_call;

/* An instance may serve many forwards before their backwards, so all that backward needs goes through `keep`.
 * Calls come concurrently if the program runs the layer on several threads. */
typedef struct drawbar_operation {
  size_t struct_size;
  const char* name;
  drawbar_status (*forward)(void* instance, const drawbar_call* call);

  /* An input that is given no gradient has a zero one. */
  drawbar_status (*backward)(void* instance, const drawbar_call* call);

  /* For `drawbar conform`: gives, as its outputs, a few valid inputs in fp32 for a group of one rank. */
  drawbar_status (*sample)(void* instance, const drawbar_call* call);
} drawbar_operation;

typedef struct drawbar_layer {
  size_t struct_size;
  const drawbar_operation* const* operations; /* ends with NULL */
} drawbar_layer;

#endif
