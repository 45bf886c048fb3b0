/* Kind "sharding": where weights and gradients live, who updates what, and which collective runs when.
 *
 * The plugin hears events and answers them through a drawbar_sharding_host. It never reads or writes a
 * buffer itself, so it serves any device. Tables with sparse gradients are not in its plan: the host moves their rows.
 */
#ifndef DRAWBAR_ABI_SHARDING_H
#define DRAWBAR_ABI_SHARDING_H

#include "communication.h"
#include "precision.h"

/* Capability: every rank claims every one of its parameters as a single slice. */
#define DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS UINT64_C(1)

/* Capability, since 1.1: it shards frozen parameters too. Those of units then go to further instances, one for each of
 * their types, whose plans say `is_frozen`. It needs `unit_enter`. */
#define DRAWBAR_SHARDING_TAKES_FROZEN UINT64_C(2)

/* The host's own handles. They last as long as the instance. */
typedef struct drawbar_engine drawbar_engine;
typedef struct drawbar_channel drawbar_channel;

enum {
  DRAWBAR_MEMORY_DEVICE = 0,   /* beside the model */
  DRAWBAR_MEMORY_EXCHANGE = 1, /* the same, from the transport if it has faster memory for collectives */
  DRAWBAR_MEMORY_HOST = 2,     /* the CPU's, wherever the model is */

  /* Since 1.1: the CPU's, or the disk that the config names for them. Only `zero`, `copy` and `claim` take these. */
  DRAWBAR_MEMORY_OFFLOADED_GRADIENTS = 3,
  DRAWBAR_MEMORY_OFFLOADED_WEIGHTS = 4
};

/* A range of one parameter that this rank updates. Of the ranks that claim an element, exactly one is its
 * primary, which counts it in norms and sums. The host checks that. The range's master and optimizer state will lie
 * where its gradient does, unless the config offloads them to a disk. If the weight lies elsewhere, the host sends it
 * there while the optimizer is at work. */
typedef struct drawbar_claim {
  size_t struct_size;
  int64_t parameter;
  int64_t offset;
  int32_t primary;
  drawbar_buffer weight;   /* the range's weights, which the optimizer rewrites at each step */
  drawbar_buffer gradient; /* as long as `weight`; holds the range's summed gradient when a step begins */
} drawbar_claim;

/* Called only from within an event, on that event's thread. Every buffer lies within one from `allocate`. */
typedef struct drawbar_sharding_host {
  size_t struct_size;
  drawbar_engine* engine;

  /* Memory of undefined content. It lasts until `release` or the end of the instance, and beyond that for
   * as long as a weight, a claim or a collective uses it. */
  drawbar_status (*allocate)(drawbar_engine* engine, drawbar_type type, int64_t count, int32_t memory,
                             drawbar_buffer* buffer);
  drawbar_status (*release)(drawbar_engine* engine, drawbar_buffer buffer);

  drawbar_status (*zero)(drawbar_engine* engine, drawbar_buffer buffer);

  /* to = from, or to += from if `add`. The counts are equal; the types and the memories may differ. */
  drawbar_status (*copy)(drawbar_engine* engine, drawbar_buffer to, drawbar_buffer from, int32_t add);

  /* In `plan`, once for each parameter and in one order on all its replicas: moves its values into `home`, where the
   * model reads them from now on. `home` has the weight type. */
  drawbar_status (*place_weight)(drawbar_engine* engine, int64_t parameter, drawbar_buffer home);

  /* In `plan`, after the parameter's `place_weight`. */
  drawbar_status (*claim)(drawbar_engine* engine, const drawbar_claim* claim);

  /* Like `copy`, from the range at `offset` of this micro-batch's gradient. A parameter that got no
   * gradient reads as zeros. */
  drawbar_status (*read_gradient)(drawbar_engine* engine, int64_t parameter, int64_t offset, drawbar_buffer to,
                                  int32_t add);

  /* Frees a gradient early. The host frees the rest after `backward_end`. Since 1.1, one that is dropped before it is
   * ready is not announced, and comes with a later backward of the same step. */
  drawbar_status (*drop_gradient)(drawbar_engine* engine, int64_t parameter);

  /* As in drawbar_communication. The host fills in the stream. */
  drawbar_status (*start)(drawbar_engine* engine, drawbar_channel* channel, const drawbar_collective* collective,
                          drawbar_ticket* ticket);
  drawbar_status (*test)(drawbar_engine* engine, drawbar_channel* channel, drawbar_ticket ticket, int32_t* done);
  drawbar_status (*wait)(drawbar_engine* engine, drawbar_channel* channel, drawbar_ticket ticket);

  /* For a parameter of a unit. Takes its home away, so that the model has no values for it until the second function
   * names a home that holds them. */
  drawbar_status (*withdraw_weight)(drawbar_engine* engine, int64_t parameter);
  drawbar_status (*restore_weight)(drawbar_engine* engine, int64_t parameter, drawbar_buffer home);
} drawbar_sharding_host;

/* Ranks that hold copies of the same parameters. The two channels join the same ranks and move
 * independently, so a late reduction never holds up a weight. */
typedef struct drawbar_replicas {
  size_t struct_size;
  int32_t rank;
  int32_t size;
  const int64_t* parameters; /* indices into the plan's list, ascending */
  int64_t parameter_count;
  drawbar_channel* gradient_channel;
  drawbar_channel* weight_channel;
} drawbar_replicas;

/* A part of the model that announces when it needs its weights. A parameter may be in several units, and one that is in
 * none is needed at all times. */
typedef struct drawbar_unit {
  size_t struct_size;
  const char* name;
  const int64_t* parameters; /* indices into the plan's list, ascending */
  int64_t parameter_count;
} drawbar_unit;

/* It lasts, with all that it points to, as long as the instance. */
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
  drawbar_device device; /* the model's */

  /* Since 1.1. The parameters have no gradients, so a claim's is not read. The only events are those of units, and
   * `publish` after a load. */
  int32_t is_frozen;
} drawbar_plan;

/* Events come in this order: plan, then for each step { for each micro-batch { backward_begin,
 * gradient_ready..., backward_end }, and publish unless the step was skipped }. A load is followed by a publish too.
 * If the program goes on after a step's last micro-batch, the host keeps the sums and begins again, as after a skipped
 * step. Units are entered and left at any time after plan, and none is open at backward_end or publish. */
typedef struct drawbar_sharding {
  size_t struct_size;

  /* Places the weights and claims this rank's slices. All replicas are given equal values. */
  drawbar_status (*plan)(void* instance, const drawbar_plan* plan);

  /* `first` and `last` give the micro-batch's place in its step. */
  drawbar_status (*backward_begin)(void* instance, int32_t first, int32_t last);

  /* At most once for each parameter, in an order that may differ between ranks; an unused parameter never
   * comes. It must not wait for a collective, which another rank may only start in `backward_end`. */
  drawbar_status (*gradient_ready)(void* instance, int64_t parameter);

  /* After the last micro-batch, returns with each claim's gradient summed over micro-batches and replicas. */
  drawbar_status (*backward_end)(void* instance);

  /* The claimed weights have changed. Returns with every weight's home up to date. */
  drawbar_status (*publish)(void* instance);

  /* Optional, as a pair. From `unit_enter` to its `unit_exit`, the unit's parameters must have their homes. Units nest,
   * also within themselves. Replicas should enter the same units in the same order; tag collectives with the unit's
   * name, so that those who do not get an error. */
  drawbar_status (*unit_enter)(void* instance, int64_t unit, int32_t in_backward);
  drawbar_status (*unit_exit)(void* instance, int64_t unit);
} drawbar_sharding;

#endif
