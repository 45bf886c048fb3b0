#define EXAMPLE "examples/scheduler.c"
#include "fault.h"

static drawbar_status broken_schedule(void* instance, drawbar_rates* rates) {
  static int calls;
  Schedule* self = instance;
  if (has_fault("negative_rate")) rates->lr *= 1 - ((double)rates->step / 1000);
  if (has_fault("beta_above_one")) rates->beta1 += (double)rates->step / 1000;
  if (has_fault("unguarded_option")) rates->lr /= self->warmup_steps - 1;
  if (has_fault("static_state")) rates->lr /= ++calls;
  if (has_fault("counts_calls")) ++self->warmup_steps;
  return schedule(instance, rates);
}

const drawbar_plugin* drawbar_plugin_entry(void) {
  static const drawbar_scheduler table = {sizeof(drawbar_scheduler), broken_schedule};
  return renamed(&plugin, &table);
}
