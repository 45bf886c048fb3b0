/* Kind "optimizer": state slots, and the update of slices.
 *
 * An optimizer never communicates and keeps nothing between steps outside its declared state. That is what
 * lets the host shard tensors. A step runs:
 *   1. measure (optional): add to the parameter's sums, such as squared norms;
 *   2. the host totals the sums over slices and ranks;
 *   3. combine_model and combine (optional): turn the totals into state of the model, and of each parameter;
 *   4. 1 to 3 again, for each further round;
 *   5. update.
 * A basic optimizer gives the `_tile` functions. A fused one gives the `_slices` functions. */
#ifndef DRAWBAR_ABI_OPTIMIZER_H
#define DRAWBAR_ABI_OPTIMIZER_H

#include "plugin.h"

/* Capabilities of a fused optimizer: the 16-bit types that it takes for gradients and weights, beside fp32.
 * For a basic one the host converts. */
#define DRAWBAR_OPTIMIZER_BF16 UINT64_C(1)
#define DRAWBAR_OPTIMIZER_FP16 UINT64_C(2)

/* Capability: the optimizer is lazy. It updates only those rows of a matrix that have a gradient in this step, and the
 * others keep their weights and state. A basic optimizer gets a tile for each such row, and a fused one gets slices
 * with `rows`. */
#define DRAWBAR_OPTIMIZER_SPARSE UINT64_C(4)

enum { DRAWBAR_MAX_SLOTS = 16, DRAWBAR_MAX_SUMS = 16, DRAWBAR_MAX_ROUNDS = 16, DRAWBAR_MAX_MODEL_STATE = 1024 };

/* How many values a slot has. */
enum {
  DRAWBAR_PER_ELEMENT = 0,
  DRAWBAR_PER_PARAMETER = 1, /* one, or as drawbar_needs says; they are replicated, not sharded */
  DRAWBAR_PER_BLOCK = 2      /* since 1.1: one for each `alignment` elements; the last block may be short */
};

/* One array of optimizer state, such as Adam's exp_avg. The host owns it, and fills it with zero bytes at first. */
typedef struct drawbar_slot {
  size_t struct_size;
  const char* name;
  int32_t extent;
  int32_t reserved; /* unused */

  /* Since 1.1. The slot's dtype: any type of base.h, or 0 for fp32. Cast the slot's pointer to that type. */
  drawbar_type type;
} drawbar_slot;

#ifndef __cplusplus
/* One entry of a slot table: DRAWBAR_SLOT("momentum", PER_ELEMENT), DRAWBAR_TYPED_SLOT("code", PER_ELEMENT, UINT8). */
#define DRAWBAR_SLOT(name, extent) (&(const drawbar_slot){sizeof(drawbar_slot), name, DRAWBAR_##extent, 0, 0})
#define DRAWBAR_TYPED_SLOT(name, extent, type) \
  (&(const drawbar_slot){sizeof(drawbar_slot), name, DRAWBAR_##extent, 0, DRAWBAR_##type})
#endif

typedef struct drawbar_step {
  size_t struct_size;
  const drawbar_host* host;
  int64_t number; /* from 1; steps that were skipped, or in which these parameters were frozen, do not count */

  /* The options' values for this step. A scheduler changes those named "lr" and "betas", so read options here. */
  const drawbar_value* const* options;

  /* The factor that unscales, averages and clips the gradients. A fused optimizer multiplies each gradient by it. */
  float gradient_scale;

  /* The device of the slices and their sums. On a CUDA device, queue the work on `stream` and return without
   * waiting. */
  drawbar_device device;
  void* stream;

  /* Since 1.1. */
  int64_t round;             /* the current round in measure and the combine functions, from 0 */
  const double* model_state; /* `model_state_count` values, in host memory */
} drawbar_step;

/* What a basic optimizer works on: a non-empty range of one parameter, in host memory. */
typedef struct drawbar_tile {
  size_t struct_size;
  const drawbar_parameter* parameter;
  int64_t offset; /* the index of the tile's first element within the parameter */
  int64_t count;
  const float* gradient; /* already scaled */
  float* weight;

  /* One pointer for each slot. A per-element or per-block slot starts at the tile's own first value. A per-parameter
   * slot starts at the parameter's, and is read-only here unless the parameter is `whole`. */
  float* const* state;

  /* The parameter's `sum_count` sums, and then its `extra_sums`. In measure, add the tile's share to them; they are
   * all zeros unless there are extra sums. In update they are the last round's totals, and read-only. */
  double* sums;
} drawbar_tile;

/* What a fused optimizer works on: a non-empty range of one parameter, on the step's device. */
typedef struct drawbar_slice {
  size_t struct_size;
  const drawbar_parameter* parameter;
  int64_t offset;
  int64_t count;
  drawbar_buffer gradient; /* not yet scaled; read-only */
  float* master;           /* NULL with `no_master`: then read `weight`, and round the result into it yourself */
  drawbar_buffer weight;   /* gets the new master, rounded to nearest even; in fp32 it is the master itself */
  float* const* state;     /* as in a tile */
  double* sums;            /* as in a tile */

  /* If `row_width` is not 0, the slice is whole rows of that width, and `gradient` holds only those in `rows`:
   * distinct, ascending, counted from the slice's first, and perhaps none. Only with DRAWBAR_OPTIMIZER_SPARSE. */
  int64_t row_width;
  const int64_t* rows;
  int64_t row_count;
} drawbar_slice;

/* An optimizer's requirements for one parameter. The host passes the struct zeroed. */
typedef struct drawbar_needs {
  size_t struct_size;
  int32_t whole;         /* one rank gets all of the parameter, as one tile or slice */
  uint32_t unused_slots; /* bit i: slot i gets no memory, and its pointer is NULL */

  /* Since 1.1. Tiles and slices start and end at multiples of `alignment`, or at the parameter's end. Set it to the row
   * length to get whole rows. 0 means no alignment, which is refused if a per-block slot is in use. */
  int64_t alignment;
  int64_t extra_sums;                     /* further sums, such as one for each row and column; at most 2^31 */
  int64_t slot_counts[DRAWBAR_MAX_SLOTS]; /* the length of each per-parameter slot, at most 2^36; 0 means 1 */

  /* If the weight is bf16, it gets no fp32 master. For a basic optimizer the host then rounds each new weight
   * stochastically. A fused one can do the same with random.h. */
  int32_t no_master;
} drawbar_needs;

typedef struct drawbar_optimizer {
  size_t struct_size;
  const char* state_schema;         /* such as "adam/1"; optimizers with the same one can load each other's state */
  const drawbar_slot* const* slots; /* ends with NULL; may be NULL */
  int32_t sum_count;                /* the number of sums for each parameter; they need a measure function */

  /* The functions of a basic optimizer. They are called concurrently, on tiles that do not overlap. `measure_tile` may
   * change per-element and per-block state, but not the weight. The host's `scratch` and `fail` serve them. */
  void (*update_tile)(void* instance, const drawbar_step* step, const drawbar_tile* tile);
  void (*measure_tile)(void* instance, const drawbar_step* step, const drawbar_tile* tile);

  /* The functions of a fused optimizer. They get this rank's slices of one parameter group, all at once or in several
   * calls. */
  drawbar_status (*update_slices)(void* instance, const drawbar_step* step, const drawbar_slice* const* slices,
                                  int64_t count);
  drawbar_status (*measure_slices)(void* instance, const drawbar_step* step, const drawbar_slice* const* slices,
                                   int64_t count);

  /* Optional. After each round, writes the per-parameter slots of `state`; the other pointers are NULL. Every rank that
   * updates a part of the parameter makes the same call. It is not called on a CUDA device, where `update_slices`
   * must write those slots. */
  void (*combine)(void* instance, const drawbar_step* step, const drawbar_parameter* parameter, const double* totals,
                  float* const* state);

  /* Optional. Called for each parameter, any number of times. It must give the same answer each time and on all
   * ranks. */
  void (*describe_needs)(void* instance, const drawbar_parameter* parameter, drawbar_needs* needs);

  /* Since 1.1; all are optional. */

  /* How often measure and combine run in a step; 0 means 1. Each round's sums start from zero, so keep in a slot what a
   * later round needs. More than 1 cannot be combined with DRAWBAR_TAKES_CUDA. */
  int32_t rounds;

  /* State of the whole model, such as one step size: doubles that start at zero. All parameter groups whose optimizers
   * have this `state_schema` share it. `combine_model` writes it after each round, on every rank and with the first
   * such group's options. Its `totals` are the `sum_count` sums, added up over all those groups' parameters. */
  int32_t model_state_count;
  void (*combine_model)(void* instance, const drawbar_step* step, const double* totals, double* state);

  /* Basic and fused optimizers may both have this, but not with DRAWBAR_TAKES_CUDA. It turns the tile's weights into
   * those to evaluate and export, such as an average. It is called concurrently, and only after an update. The tile has
   * no gradient and no sums, and its state is read-only. The host restores the training weights afterwards. */
  void (*evaluation_weights)(void* instance, const drawbar_step* step, const drawbar_tile* tile);
} drawbar_optimizer;

#endif
