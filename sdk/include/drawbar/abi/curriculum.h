/* Kind "curriculum": the difficulty at a step. */
#ifndef DRAWBAR_ABI_CURRICULUM_H
#define DRAWBAR_ABI_CURRICULUM_H

#include "plugin.h"

typedef struct drawbar_lesson {
  size_t struct_size;
  int64_t step; /* counted from 1, including skipped steps */
  int64_t min_difficulty;
  int64_t max_difficulty; /* not below the minimum */

  int64_t difficulty; /* the output, which the plugin sets */
} drawbar_lesson;

/* The plugin's options come from the config's "schedule_config". */
typedef struct drawbar_curriculum {
  size_t struct_size;

  /* Sets `lesson->difficulty`. It must depend only on `lesson` and the options: the host may ask for any step in any
   * order, and a curriculum has no saved state. The host asks for step 1 when a config is loaded, so that is the time
   * to refuse a minimum or maximum with DRAWBAR_BAD_INPUT. */
  drawbar_status (*difficulty)(void* instance, drawbar_lesson* lesson);
} drawbar_curriculum;

#endif
