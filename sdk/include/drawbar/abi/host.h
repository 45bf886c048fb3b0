/* Services that the host offers to plugins of every kind. Each may be called from any thread. */
#ifndef DRAWBAR_ABI_HOST_H
#define DRAWBAR_ABI_HOST_H

#include "base.h"

/* c = alpha * a * b + beta * c, for row-major matrices of one type on one device. `c` overlaps neither factor, and
 * is not read if beta is 0. */
typedef struct drawbar_matmul {
  size_t struct_size;
  drawbar_buffer a; /* rows x inner, or inner x rows if transposed */
  drawbar_buffer b; /* inner x columns, or columns x inner if transposed */
  drawbar_buffer c; /* rows x columns */
  int64_t rows;
  int64_t columns;
  int64_t inner;
  int32_t a_is_transposed;
  int32_t b_is_transposed;
  float alpha;
  float beta;
} drawbar_matmul;

typedef struct drawbar_host {
  size_t struct_size;

  /* Shows the user a warning. The same text is shown once, and by one rank. */
  void (*warn)(const char* message);

  /* Calls `task` once for each index below `count`, concurrently on the rank's threads, and returns when
   * all calls have. */
  void (*parallel_for)(int64_t count, void (*task)(void* context, int64_t index), void* context);

  /* 1 if `device` multiplies matrices of `type` in hardware, else 0. */
  int32_t (*has_fast_matmul)(drawbar_device device, drawbar_type type);

  /* Runs on the rank's threads, or on the device's current stream. */
  drawbar_status (*matmul)(const drawbar_matmul* product);
} drawbar_host;

#endif
