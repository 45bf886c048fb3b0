#define EXAMPLE "examples/scheduler.c"
#include "fault.h"

/* Linked without the version script, it exports example_entry too. */
const drawbar_plugin* drawbar_plugin_entry(void) {
  drawbar_plugin* leaky = renamed(&plugin, &functions);
  leaky->name = "leaky";
  return leaky;
}
