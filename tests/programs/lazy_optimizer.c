/* The SDK's basic optimizer, made lazy by the capability alone. */
#define EXAMPLE "examples/optimizer.c"
#include "../broken/fault.h"

const drawbar_plugin* drawbar_plugin_entry(void) {
  drawbar_plugin* lazy = renamed(&plugin, plugin.functions);
  lazy->name = "lazy";
  lazy->capabilities = DRAWBAR_OPTIMIZER_SPARSE;
  return lazy;
}
