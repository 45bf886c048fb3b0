#define EXAMPLE "examples/curriculum.c"
#include "fault.h"

static drawbar_status broken_difficulty(void* instance, drawbar_lesson* lesson) {
  static int calls;
  Doubling* self = instance;
  if (has_fault("unguarded_option") && self->period == 1) return drawbar_fail(DRAWBAR_FAILURE, "too quick");
  if (has_fault("no_limit")) lesson->max_difficulty *= 2;
  if (has_fault("static_state")) lesson->step = ++calls;
  if (has_fault("counts_calls")) self->period *= 1.01;
  return difficulty(instance, lesson);
}

const drawbar_plugin* drawbar_plugin_entry(void) {
  static const drawbar_curriculum table = {sizeof(drawbar_curriculum), broken_difficulty};
  return renamed(&plugin, &table);
}
