#define EXAMPLE "examples/layer.c"
#include "fault.h"

static const drawbar_layer_host* real_host;
static float* latest_result;
static float latest_first_input;

static drawbar_status broken_give(drawbar_frame* frame, int64_t index, const drawbar_tensor* tensor,
                                  const drawbar_tensor* rows) {
  latest_result = tensor->buffer.data;
  return real_host->give(frame, index, tensor, rows);
}

/* Runs one of the example's functions, and notes where its result lies. */
static drawbar_status watched(drawbar_status (*function)(void*, const drawbar_call*), void* instance,
                              const drawbar_call* given) {
  real_host = given->host;
  drawbar_layer_host host = *real_host;
  host.give = broken_give;
  drawbar_call call = *given;
  call.host = &host;
  return function(instance, &call);
}

static drawbar_status broken_forward(void* instance, const drawbar_call* call) {
  const drawbar_status status = watched(forward, instance, call);
  float* input = call->inputs.items[0]->buffer.data;
  latest_first_input = input[0];
  if (has_fault("writes_input")) input[0] = 0;
  if (has_fault("unguarded_option")) latest_result[0] /= ((Swish*)instance)->beta;
  return status;
}

static drawbar_status broken_backward(void* instance, const drawbar_call* call) {
  const drawbar_status status = watched(backward, instance, call);
  if (has_fault("static_input"))
    latest_result[0] *= latest_first_input / *(const float*)call->kept.items[0]->buffer.data;
  if (has_fault("wrong_slope")) latest_result[8] *= 1.1F;
  return status;
}

const drawbar_plugin* drawbar_plugin_entry(void) {
  static const drawbar_operation operation = {sizeof(drawbar_operation), "swish", broken_forward, broken_backward,
                                              sample};
  static const drawbar_operation* const list[] = {&operation, NULL};
  static const drawbar_layer table = {sizeof(drawbar_layer), list};
  return renamed(&plugin, &table);
}
