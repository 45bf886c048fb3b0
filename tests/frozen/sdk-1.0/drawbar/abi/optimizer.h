/* Kind "optimizer": state slots, and the update of slices.
 *
 * An optimizer never communicates and keeps nothing between steps outside its declared slots. That is what
 * lets the host cut tensors anywhere. A step runs:
 *   1. measure (optional): add to the parameter's sums, such as squared norms;
 *   2. the host totals the sums over slices and ranks;
 *   3. combine (optional): once a parameter, turn the totals into per-parameter state;
 *   4. update.
 * A basic optimizer gives the `_tile` functions. A fused one gives the `_slices` functions. */
#ifndef DRAWBAR_ABI_OPTIMIZER_H
#define DRAWBAR_ABI_OPTIMIZER_H

#include "plugin.h"

/* Capabilities of a fused optimizer: the 16-bit types that it takes for gradients and weights, beside fp32.
 * For a basic one the host converts. */
#define DRAWBAR_OPTIMIZER_BF16 UINT64_C(1)
#define DRAWBAR_OPTIMIZER_FP16 UINT64_C(2)

/* Capability: it is lazy. Of a matrix it updates only the rows that have a gradient in this step, and the others keep
 * their weights and state. A basic one gets a tile for each such row, and a fused one gets slices with `rows`. */
#define DRAWBAR_OPTIMIZER_SPARSE UINT64_C(4)

enum { DRAWBAR_MAX_SLOTS = 16, DRAWBAR_MAX_SUMS = 16 };

enum { DRAWBAR_PER_ELEMENT = 0, DRAWBAR_PER_PARAMETER = 1 };

/* State that the host owns: fp32, starting at zero. */
typedef struct drawbar_slot {
  size_t struct_size;
  const char* name;
  int32_t extent;
} drawbar_slot;

#ifndef __cplusplus
/* One entry of a slot table: DRAWBAR_SLOT("momentum", PER_ELEMENT). */
#define DRAWBAR_SLOT(name, extent) (&(const drawbar_slot){sizeof(drawbar_slot), name, DRAWBAR_##extent})
#endif

typedef struct drawbar_step {
  size_t struct_size;
  const drawbar_host* host;
  int64_t number; /* from 1; skipped steps are not counted */

  /* This step's values. A scheduler changes the options named "lr" and "betas", so read options here. */
  const drawbar_value* const* options;

  /* Undoes the loss scale, averages and clips. A fused optimizer multiplies each gradient by it. */
  float gradient_scale;

  /* Where the slices lie, with their sums. On a CUDA device, put the work on `stream` and return without waiting. */
  drawbar_device device;
  void* stream;
} drawbar_step;

/* What a basic optimizer works on: a non-empty range of one parameter, in host memory. */
typedef struct drawbar_tile {
  size_t struct_size;
  const drawbar_parameter* parameter;
  int64_t offset; /* of the first element, within the parameter */
  int64_t count;
  const float* gradient; /* already scaled */
  float* weight;
  float* const* state; /* by slot: `count` values, or the parameter's one value, which is read-only here */
  double* sums;        /* in measure: zeros to add to; in update: the totals, read-only */
} drawbar_tile;

/* What a fused optimizer works on: a non-empty range of one parameter, on the step's device. */
typedef struct drawbar_slice {
  size_t struct_size;
  const drawbar_parameter* parameter;
  int64_t offset;
  int64_t count;
  drawbar_buffer gradient; /* not yet scaled; read-only */
  float* master;
  drawbar_buffer weight; /* gets the new master, rounded to nearest even; in fp32 it is the master itself */
  float* const* state;   /* as in a tile */
  double* sums;          /* as in a tile */

  /* If `row_width` is not 0, the slice is whole rows of that width, and `gradient` holds only those in `rows`:
   * distinct, ascending, counted from the slice's first, and perhaps none. Only with DRAWBAR_OPTIMIZER_SPARSE. */
  int64_t row_width;
  const int64_t* rows;
  int64_t row_count;
} drawbar_slice;

/* What an optimizer asks for one parameter. It arrives zeroed. */
typedef struct drawbar_needs {
  size_t struct_size;
  int32_t whole;         /* one rank gets all of the parameter, as one tile or slice */
  uint32_t unused_slots; /* bit i: slot i gets no memory, and its pointer is NULL */
} drawbar_needs;

typedef struct drawbar_optimizer {
  size_t struct_size;
  const char* state_schema;         /* such as "adam/1"; optimizers that share it can swap their state */
  const drawbar_slot* const* slots; /* ends with NULL; may be NULL */
  int32_t sum_count;                /* sums for each parameter; not 0 exactly if there is a measure function */

  /* Basic level. Called concurrently, on tiles that do not overlap. Measure may change per-element state,
   * but not the weight. */
  void (*update_tile)(void* instance, const drawbar_step* step, const drawbar_tile* tile);
  void (*measure_tile)(void* instance, const drawbar_step* step, const drawbar_tile* tile);

  /* Fused level. Called with slices that this rank holds of one parameter group: all at once, or in a few calls if
   * the host copies weights to a device in between. It may then cut a slice, unless that must be whole. */
  drawbar_status (*update_slices)(void* instance, const drawbar_step* step, const drawbar_slice* const* slices,
                                  int64_t count);
  drawbar_status (*measure_slices)(void* instance, const drawbar_step* step, const drawbar_slice* const* slices,
                                   int64_t count);

  /* Optional. Writes the per-parameter slots of `state`; the other pointers are NULL. Every rank that
   * updates a part of the parameter makes the same call. It is not called on a CUDA device, where `update_slices`
   * must write those slots. */
  void (*combine)(void* instance, const drawbar_step* step, const drawbar_parameter* parameter, const double* totals,
                  float* const* state);

  /* Optional. Called for each parameter, any number of times, and must answer alike each time and on all ranks. */
  void (*describe_needs)(void* instance, const drawbar_parameter* parameter, drawbar_needs* needs);
} drawbar_optimizer;

#endif
