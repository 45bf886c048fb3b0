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

/* Row i of `to` becomes the sum of weights[j] times row sources[j] of `from`, for j from starts[i] up to
 * starts[i + 1], added in that order in fp32. The matrices have one width, do not overlap, and are each fp32, bf16
 * or fp16, in either memory. The three lists are in host memory. */
typedef struct drawbar_row_mix {
  size_t struct_size;
  drawbar_matrix to;
  drawbar_matrix from;
  const int64_t* starts;  /* NULL: one term for each row */
  const int64_t* sources; /* NULL: j itself */
  const float* weights;   /* NULL: all 1 */
} drawbar_row_mix;

/* products[j] becomes row a_rows[j] of `a` times row b_rows[j] of `b`, for j below `count`. The matrices are as in a
 * row mix, and the three lists are in host memory. */
typedef struct drawbar_row_products {
  size_t struct_size;
  drawbar_matrix a;
  drawbar_matrix b;
  const int64_t* a_rows;
  const int64_t* b_rows;
  float* products;
  int64_t count;
} drawbar_row_products;

typedef struct drawbar_host {
  size_t struct_size;

  /* Shows the user a warning. The same text is shown once, and by one rank. */
  void (*warn)(const char* message);

  /* Calls `task` once for each index below `count`, concurrently on the rank's threads, and returns when
   * all calls have. */
  void (*parallel_for)(int64_t count, void (*task)(void* context, int64_t index), void* context);

  /* 1 if `device` multiplies matrices of `type` at least as fast as those of fp32, else 0. */
  int32_t (*has_fast_matmul)(drawbar_device device, drawbar_type type);

  /* These run on the rank's threads, or on the stream of the call that they are made from. */
  drawbar_status (*matmul)(const drawbar_matmul* product);
  drawbar_status (*mix_rows)(const drawbar_row_mix* mix);
  drawbar_status (*multiply_rows)(const drawbar_row_products* products);
} drawbar_host;

#endif
