/* Each plugin in this folder is sound, until the variable FAULT names one of its faults. Most wrap the SDK's example,
 * which EXAMPLE names. */
#ifndef DRAWBAR_TESTS_FAULT_H
#define DRAWBAR_TESTS_FAULT_H

#ifdef EXAMPLE
#define drawbar_plugin_entry example_entry /* NOLINT(readability-identifier-naming) */
#include EXAMPLE                           /* NOLINT(bugprone-suspicious-include) */
#undef drawbar_plugin_entry
__attribute__((visibility("default"))) const drawbar_plugin* drawbar_plugin_entry(void);
#endif

#include <drawbar/abi/plugin.h>
#include <stdlib.h>
#include <string.h>

static inline int has_fault(const char* name) {
  const char* chosen = getenv("FAULT");
  return chosen != NULL && strcmp(chosen, name) == 0;
}

static inline drawbar_plugin* renamed(const drawbar_plugin* sound, const void* table) {
  static drawbar_plugin broken;
  broken = *sound;
  broken.name = "broken";
  broken.functions = table;
  return &broken;
}

#endif
