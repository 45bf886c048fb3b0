/* A basic optimizer that uses all that ABI 1.1 has added. Round 0 measures each column and the whole gradient, and
 * round 1 the update. The update is the gradient over its column's and its block's size, and bytes count each element's
 * steps. */
#include <drawbar/abi/optimizer.h>
#include <math.h>

#include "fault.h"

enum { LR };
static const drawbar_option* const options[] = {DRAWBAR_OPTION("lr", NUMBER, "0.001", "[0, inf)", "learning rate"),
                                                NULL};

enum { STEPS, BLOCK_SIZES, COLUMNS, UPDATE_SIZE, START, PACKED };
static const drawbar_slot* slots[] = {DRAWBAR_TYPED_SLOT("steps", PER_ELEMENT, UINT8),
                                      DRAWBAR_SLOT("block_sizes", PER_BLOCK),
                                      DRAWBAR_SLOT("columns", PER_PARAMETER),
                                      DRAWBAR_TYPED_SLOT("update_size", PER_PARAMETER, FP64),
                                      DRAWBAR_SLOT("start", PER_ELEMENT),
                                      DRAWBAR_SLOT("packed", PER_ELEMENT),
                                      NULL};
static const drawbar_slot unknown_type = {sizeof(drawbar_slot), "steps", DRAWBAR_PER_ELEMENT, 0, 77};

/* The faults are looked up once, since the functions run for every tile. */
typedef struct {
  const char* fault;
  int64_t block;
  double squares; /* only faults use it */
} Instance;

static int is(const void* instance, const char* fault) {
  const char* chosen = ((const Instance*)instance)->fault;
  return chosen != NULL && strcmp(chosen, fault) == 0;
}

static drawbar_status create(const drawbar_setup* setup, void** instance) {
  (void)setup;
  Instance* self = calloc(1, sizeof(Instance));
  self->fault = getenv("FAULT");
  /* With blocks as long as a tile, no slicing changes the tiles. */
  self->block = is(self, "column_by_long_tile") ? 1024 : 96;
  *instance = self;
  return drawbar_ok();
}

static int64_t width_of(const drawbar_parameter* parameter) {
  return parameter->dimensions > 1 ? parameter->shape[parameter->dimensions - 1] : 1;
}

static void describe_needs(void* instance, const drawbar_parameter* parameter, drawbar_needs* needs) {
  needs->alignment = is(instance, "no_alignment") ? 0 : ((const Instance*)instance)->block;
  needs->extra_sums = width_of(parameter) - is(instance, "few_sums");
  needs->slot_counts[COLUMNS] = width_of(parameter);
  needs->no_master = 1;
  if (is(instance, "negative_size")) needs->slot_counts[COLUMNS] = -1;
  if (is(instance, "huge_size")) needs->slot_counts[COLUMNS] = INT64_MAX;
  if (is(instance, "small_slot")) needs->slot_counts[COLUMNS] -= 1;
}

static float change_at(const Instance* self, const drawbar_tile* tile, int64_t i) {
  const float column = tile->state[COLUMNS][(tile->offset + i) % width_of(tile->parameter)];
  return tile->gradient[i] / (1 + column + tile->state[BLOCK_SIZES][i / self->block]);
}

static void measure(void* instance, const drawbar_step* step, const drawbar_tile* tile) {
  const Instance* self = instance;
  const int64_t first = is(instance, "column_by_tile") || is(instance, "column_by_long_tile") ? 0 : tile->offset;
  for (int64_t i = 0; i < tile->count; ++i) {
    const double value = step->round == 0 ? tile->gradient[i] : change_at(instance, tile, i);
    tile->sums[0] += value * value;
    if (step->round > 0) continue;
    tile->sums[1 + ((first + i) % width_of(tile->parameter))] += fabs(value);
    float* size = &tile->state[BLOCK_SIZES][i / self->block];
    *size = fmaxf(i % self->block == 0 ? *size / 2 : *size, fabsf(tile->gradient[i]));
  }
  if (is(instance, "moves_in_measure")) tile->weight[0] /= 2;
}

static void combine_model(void* instance, const drawbar_step* step, const double* totals, double* state) {
  Instance* self = instance;
  if (step->round == 0) state[0] = (state[0] + totals[0]) / 2;
  if (step->round == 0) self->squares = state[0];
  if (is(instance, "model_overrun")) state[1] = 0;
}

static void combine(void* instance, const drawbar_step* step, const drawbar_parameter* parameter, const double* totals,
                    float* const* state) {
  const int64_t width = width_of(parameter);
  const int64_t height = parameter->count / width;
  for (int64_t i = 0; i < width && step->round == 0; ++i) state[COLUMNS][i] = (float)(totals[1 + i] / (double)height);
  if (step->round == 1) *(double*)state[UPDATE_SIZE] = sqrt(totals[0] / (double)parameter->count);
  if (step->round == 0 && is(instance, "rounds_in_instance")) ((Instance*)instance)->squares = totals[0];
}

static void update(void* instance, const drawbar_step* step, const drawbar_tile* tile) {
  const int uses_instance = is(instance, "model_in_instance") || is(instance, "rounds_in_instance");
  const double squares = uses_instance ? ((const Instance*)instance)->squares : step->model_state[0];
  const double size = *(const double*)tile->state[UPDATE_SIZE];
  const float rate = (float)(step->options[LR]->number * (1 + (squares / (1000 + squares))) / (0.1 + size));
  uint8_t* steps = (uint8_t*)tile->state[STEPS];
  for (int64_t i = 0; i < tile->count; ++i) {
    if (step->number == 1) tile->state[START][i] = tile->weight[i];
    tile->weight[i] -= rate * change_at(instance, tile, i) * (steps[i] < 100 ? 1 : 0.5F);
    ++steps[i];
  }
  /* These bytes read as NaN. */
  memset(tile->state[PACKED], 0xFF, (size_t)tile->count * sizeof(float));
  if (is(instance, "bytes_as_floats")) tile->state[STEPS][tile->count - 1] = 0;
}

static void evaluation_weights(void* instance, const drawbar_step* step, const drawbar_tile* tile) {
  (void)step;
  const int64_t stride = is(instance, "evaluation_by_tile") ? 0 : 1;
  for (int64_t i = 0; i < tile->count; ++i) tile->weight[i] = (tile->weight[i] + tile->state[START][i * stride]) / 2;
  if (is(instance, "evaluation_writes")) tile->state[START][0] += 1;
}

const drawbar_plugin* drawbar_plugin_entry(void) {
  static drawbar_optimizer table = {.struct_size = sizeof(drawbar_optimizer),
                                    .state_schema = "extended/1",
                                    .slots = slots,
                                    .sum_count = 1,
                                    .update_tile = update,
                                    .measure_tile = measure,
                                    .combine = combine,
                                    .describe_needs = describe_needs,
                                    .rounds = 2,
                                    .model_state_count = 1,
                                    .combine_model = combine_model,
                                    .evaluation_weights = evaluation_weights};
  static const drawbar_plugin plugin = {DRAWBAR_PLUGIN_HEADER, .kind = "optimizer", .name = "extended",
                                        .version = "1",        .summary = "",       .options = options,
                                        .create = create,      .destroy = free,     .functions = &table};
  if (has_fault("unknown_type")) slots[STEPS] = &unknown_type;
  if (has_fault("many_rounds")) table.rounds = DRAWBAR_MAX_ROUNDS + 1;
  return &plugin;
}
