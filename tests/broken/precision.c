#define EXAMPLE "examples/precision.c"
#include "fault.h"

static drawbar_status broken_types(void* instance, drawbar_device device, drawbar_types* types) {
  const drawbar_status status = choose_types(instance, device, types);
  if (has_fault("mixed_halves")) types->compute = DRAWBAR_BF16;
  if (has_fault("unguarded_option") && ((Scaler*)instance)->window == 1) ((Scaler*)instance)->scale = 0;
  return status;
}

static drawbar_status broken_judgement(void* instance, int32_t overflow, int32_t* skip) {
  Scaler* self = instance;
  if (has_fault("never_stops") && overflow && self->scale < 2) self->scale = 2;
  const drawbar_status status = judge_step(instance, overflow, skip);
  if (has_fault("never_skips")) *skip = 0;
  if (has_fault("wrong_way") && overflow) self->scale *= 4;
  return status;
}

static drawbar_status broken_load(void* instance, const double* state) {
  const double forgetful[] = {state[0], 0};
  return load(instance, has_fault("forgets_counter") ? forgetful : state);
}

const drawbar_plugin* drawbar_plugin_entry(void) {
  static drawbar_precision table;
  table = functions;
  table.choose_types = broken_types;
  table.judge_step = broken_judgement;
  table.load = broken_load;
  return renamed(&plugin, &table);
}
