/* Services that the host offers to plugins. Each may be called from any thread. */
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
  const int64_t* starts;  /* if NULL, each row has one term */
  const int64_t* sources; /* if NULL, term j is row j */
  const float* weights;   /* if NULL, all weights are 1 */
} drawbar_row_mix;

/* products[j] becomes the dot product of row a_rows[j] of `a` and row b_rows[j] of `b`, for j below `count`. The
 * matrices are as in drawbar_row_mix, and the three lists are in host memory. */
typedef struct drawbar_row_products {
  size_t struct_size;
  drawbar_matrix a;
  drawbar_matrix b;
  const int64_t* a_rows;
  const int64_t* b_rows;
  float* products;
  int64_t count;
} drawbar_row_products;

/* Since 1.2. The reduced QR decomposition a = q * r of row-major matrices, all in fp32 or all in fp64. With k the
 * lesser of `rows` and `columns`, the k columns of `q` are orthonormal, and `r` is upper triangular with no negative
 * value on its diagonal. The results may overlap `a`. */
typedef struct drawbar_qr {
  size_t struct_size;
  drawbar_buffer a; /* rows x columns */
  drawbar_buffer q; /* rows x k */
  drawbar_buffer r; /* k x columns; not written if its `data` is NULL */
  int64_t rows;
  int64_t columns;
} drawbar_qr;

/* Since 1.2. The eigenvalues and orthonormal eigenvectors of a symmetric matrix, with the largest value first. The
 * types and the overlap are as in drawbar_qr. A vector's sign is arbitrary, and so is the basis for equal values. */
typedef struct drawbar_eigen {
  size_t struct_size;
  drawbar_buffer a;       /* size x size; its lower triangle counts */
  drawbar_buffer vectors; /* size x size; column i belongs to value i */
  drawbar_buffer values;  /* size; not written if its `data` is NULL */
  int64_t size;
} drawbar_eigen;

struct drawbar_tile; /* see optimizer.h */

typedef struct drawbar_host {
  size_t struct_size;

  /* Shows the user a warning. The same text is shown once, and by one rank. */
  void (*warn)(const char* message);

  /* Calls `task` once for each index below `count`, concurrently on the rank's threads, and returns when
   * all calls have. */
  void (*parallel_for)(int64_t count, void (*task)(void* context, int64_t index), void* context);

  /* Returns 1 if `device` multiplies matrices of `type` at least as fast as those of fp32, else 0. */
  int32_t (*has_fast_matmul)(drawbar_device device, drawbar_type type);

  /* These three run on the rank's CPU threads, or for device buffers on the stream of the current plugin call. */
  drawbar_status (*matmul)(const drawbar_matmul* product);
  drawbar_status (*mix_rows)(const drawbar_row_mix* mix);
  drawbar_status (*multiply_rows)(const drawbar_row_products* products);

  /* Since 1.2. These two run as `matmul` does, and fail for a matrix with an inf or a NaN. */
  drawbar_status (*qr)(const drawbar_qr* decomposition);
  drawbar_status (*symmetric_eigen)(const drawbar_eigen* decomposition);

  /* Since 1.2. These two are for a basic optimizer, on the thread and with the very pointer that it got the tile with.
   *
   * `scratch` returns zeroed host memory, aligned for any type, which the host frees when the tile's function returns.
   * If there is not enough, it fails the tile and returns NULL.
   *
   * `fail` takes any status, such as one that the host has returned. Unless that is a success, it ends the run when the
   * tile's function returns. The host copies the message at once, and reports the first. */
  void* (*scratch)(const struct drawbar_tile* tile, int64_t bytes);
  void (*fail)(const struct drawbar_tile* tile, drawbar_status status);
} drawbar_host;

#endif
