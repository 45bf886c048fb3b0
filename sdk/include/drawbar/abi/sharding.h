/* Kind "sharding": where weights and gradients live, who updates what, and which collective runs when.
 *
 * The plugin receives events and acts on them through a drawbar_sharding_host. It never reads or writes a
 * buffer itself, so it serves any device. Tables with sparse gradients are not in its plan: the host moves their rows.
 */
#ifndef DRAWBAR_ABI_SHARDING_H
#define DRAWBAR_ABI_SHARDING_H

#include "communication.h"
#include "precision.h"

/* Capability: every rank claims every one of its parameters as a single slice. */
#define DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS UINT64_C(1)

/* Capability, since 1.1: the plugin shards frozen parameters too. The host gives the frozen parameters of units to
 * further instances, one for each dtype, whose plans have `is_frozen` set. It requires `unit_enter`. */
#define DRAWBAR_SHARDING_TAKES_FROZEN UINT64_C(2)

/* The host's own handles. They last as long as the instance. */
typedef struct drawbar_engine drawbar_engine;
typedef struct drawbar_channel drawbar_channel;

enum {
  DRAWBAR_MEMORY_DEVICE = 0,   /* on the model's device */
  DRAWBAR_MEMORY_EXCHANGE = 1, /* the same, but from the transport if it has faster memory for collectives */
  DRAWBAR_MEMORY_HOST = 2,     /* CPU memory, wherever the model is */

  /* Since 1.1: CPU memory, or the disk if the config offloads to one. Only `zero`, `copy` and `claim` accept these. */
  DRAWBAR_MEMORY_OFFLOADED_GRADIENTS = 3,
  DRAWBAR_MEMORY_OFFLOADED_WEIGHTS = 4
};

/* A range of one parameter that this rank updates. Of the ranks that claim an element, exactly one is its primary,
 * which counts it in norms and sums. The host checks that. The range's master weights and optimizer state are placed on
 * the same device as its gradient, unless the config offloads them to a disk. If the weight is on another device, the
 * host copies it there while the optimizer runs. */
typedef struct drawbar_claim {
  size_t struct_size;
  int64_t parameter;
  int64_t offset;
  int32_t primary;
  drawbar_buffer weight;   /* the range's weights, which the optimizer rewrites at each step */
  drawbar_buffer gradient; /* as long as `weight`; holds the range's summed gradient when a step begins */

  /* Since 1.2. If set, this rank does not update the range, and `weight` is only a copy that the plugin renews in
   * `publish`. The host writes the program's own changes to it. `primary` and `gradient` are ignored. */
  int32_t is_copy;
} drawbar_claim;

/* Functions that the plugin may call, only during an event and on that event's thread. Every buffer must lie within one
 * from `allocate`. */
typedef struct drawbar_sharding_host {
  size_t struct_size;
  drawbar_engine* engine;

  /* Allocates uninitialized memory. It lasts until `release` or the end of the instance, and beyond that for as long as
   * a weight, a claim or a collective uses it. */
  drawbar_status (*allocate)(drawbar_engine* engine, drawbar_type type, int64_t count, int32_t memory,
                             drawbar_buffer* buffer);
  drawbar_status (*release)(drawbar_engine* engine, drawbar_buffer buffer);

  drawbar_status (*zero)(drawbar_engine* engine, drawbar_buffer buffer);

  /* to = from, or to += from if `add`. The counts are equal; the types and the memories may differ. */
  drawbar_status (*copy)(drawbar_engine* engine, drawbar_buffer to, drawbar_buffer from, int32_t add);

  /* Moves the parameter's values into `home`, where the model reads them from now on. `home` has the weight dtype. Call
   * it in `plan`, once for each parameter and in the same order on all its replicas. */
  drawbar_status (*place_weight)(drawbar_engine* engine, int64_t parameter, drawbar_buffer home);

  /* Makes this rank update a range. Call it in `plan`, after the parameter's `place_weight`. */
  drawbar_status (*claim)(drawbar_engine* engine, const drawbar_claim* claim);

  /* Like `copy`, from the range at `offset` of this micro-batch's gradient. A parameter that got no
   * gradient reads as zeros. */
  drawbar_status (*read_gradient)(drawbar_engine* engine, int64_t parameter, int64_t offset, drawbar_buffer to,
                                  int32_t add);

  /* Frees a gradient early. The host frees the rest after `backward_end`. Since 1.1, a gradient that is dropped before
   * it is ready gets no `gradient_ready`, and arrives with a later backward of the same step. */
  drawbar_status (*drop_gradient)(drawbar_engine* engine, int64_t parameter);

  /* These work as in drawbar_communication. The host fills in the stream. */
  drawbar_status (*start)(drawbar_engine* engine, drawbar_channel* channel, const drawbar_collective* collective,
                          drawbar_ticket* ticket);
  drawbar_status (*test)(drawbar_engine* engine, drawbar_channel* channel, drawbar_ticket ticket, int32_t* done);
  drawbar_status (*wait)(drawbar_engine* engine, drawbar_channel* channel, drawbar_ticket ticket);

  /* For a parameter of a unit: `withdraw_weight` detaches it from its memory, so that the model has no values for it
   * until `restore_weight` supplies a buffer that holds them. */
  drawbar_status (*withdraw_weight)(drawbar_engine* engine, int64_t parameter);
  drawbar_status (*restore_weight)(drawbar_engine* engine, int64_t parameter, drawbar_buffer home);

  /* Since 1.2. Makes a channel among some members of `parent`, as drawbar_communication's `split` does. All members of
   * `parent` call it, in `plan`. */
  drawbar_status (*split)(drawbar_engine* engine, drawbar_channel* parent, const int32_t* members, int32_t count,
                          drawbar_channel** channel);
} drawbar_sharding_host;

/* The ranks that hold copies of the same parameters. The two channels connect the same ranks but progress
 * independently, so a late gradient reduction never delays an all-gather of weights. */
typedef struct drawbar_replicas {
  size_t struct_size;
  int32_t rank;
  int32_t size;
  const int64_t* parameters; /* indices into the plan's list, ascending */
  int64_t parameter_count;
  drawbar_channel* gradient_channel;
  drawbar_channel* weight_channel;

  /* Since 1.2. Each member's rank in the whole run, ascending. The ranks of one host are usually consecutive. */
  const int32_t* world_ranks;
} drawbar_replicas;

/* A part of the model that announces when it needs its weights. A parameter may be in several units, and one that is in
 * none is needed at all times. */
typedef struct drawbar_unit {
  size_t struct_size;
  const char* name;
  const int64_t* parameters; /* indices into the plan's list, ascending */
  int64_t parameter_count;
} drawbar_unit;

/* The description of the model. It lasts, with all that it points to, as long as the instance. */
typedef struct drawbar_plan {
  size_t struct_size;
  const drawbar_sharding_host* host;
  const drawbar_types* types;
  const drawbar_parameter* const* parameters; /* in the model's order; none is empty, and there may be none */
  int64_t parameter_count;
  const drawbar_replicas* const* replicas; /* each parameter is in exactly one */
  int64_t replicas_count;
  const drawbar_unit* const* units;
  int64_t unit_count;
  drawbar_device device; /* the model's device */

  /* Since 1.1. If set, the parameters have no gradients, and a claim's `gradient` is ignored. The only events are those
   * of units, and `publish` after a checkpoint is loaded. Since 1.2, the weight type may then also be uint8 or fp64. */
  int32_t is_frozen;
} drawbar_plan;

/* Events come in this order: plan, then for each step { for each micro-batch { backward_begin,
 * gradient_ready..., backward_end }, and publish unless the step was skipped }. A load is followed by a publish too.
 * If the program goes on after a step's last micro-batch, the host keeps the sums and begins again, as after a skipped
 * step. Units are entered and left at any time after plan, and none is open at backward_end or publish. */
typedef struct drawbar_sharding {
  size_t struct_size;

  /* Places the weights and claims this rank's slices. All replicas start with equal weights. */
  drawbar_status (*plan)(void* instance, const drawbar_plan* plan);

  /* `first` and `last` say whether this is the step's first or last micro-batch. */
  drawbar_status (*backward_begin)(void* instance, int32_t first, int32_t last);

  /* Called at most once for each parameter, in an order that may differ between ranks, and never for an unused one. It
   * must not wait for a collective, which another rank may only start in `backward_end`. */
  drawbar_status (*gradient_ready)(void* instance, int64_t parameter);

  /* After the last micro-batch, returns with each claim's gradient summed over micro-batches and replicas. */
  drawbar_status (*backward_end)(void* instance);

  /* Called when the claimed weights have changed. It must bring every weight's home up to date before it returns. */
  drawbar_status (*publish)(void* instance);

  /* Optional, as a pair. From `unit_enter` to its `unit_exit`, the unit's parameters must be gathered in their homes.
   * Units nest, also within themselves. Replicas enter the same units in the same order, but one that enters a unit
   * only for the others leaves it at once. So let the collectives follow from the order of entries alone.
   * `in_backward` is also set for a forward that runs during backward, as in activation checkpointing. */
  drawbar_status (*unit_enter)(void* instance, int64_t unit, int32_t in_backward);
  drawbar_status (*unit_exit)(void* instance, int64_t unit);
} drawbar_sharding;

#endif
