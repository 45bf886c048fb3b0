/* Services that the host offers to plugins of every kind. Each may be called from any thread. */
#ifndef DRAWBAR_ABI_HOST_H
#define DRAWBAR_ABI_HOST_H

#include "base.h"

typedef struct drawbar_host {
  size_t struct_size;

  /* Shows the user a warning. The same text is shown once, and by one rank. */
  void (*warn)(const char* message);

  /* Calls `task` once for each index below `count`, concurrently on the rank's threads, and returns when
   * all calls have. */
  void (*parallel_for)(int64_t count, void (*task)(void* context, int64_t index), void* context);

  /* 1 if `device` multiplies matrices of `type` in hardware, else 0. */
  int32_t (*has_fast_matmul)(drawbar_device device, drawbar_type type);
} drawbar_host;

#endif
