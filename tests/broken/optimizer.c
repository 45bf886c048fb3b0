/* A fused SGD with momentum, for fp32 and bf16. */
#include <drawbar/abi/optimizer.h>
#include <drawbar/abi/random.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "fault.h"

enum { LR, MOMENTUM };
static const drawbar_option* options[] = {
    DRAWBAR_OPTION("lr", NUMBER, "0.001", "[0, inf)", "learning rate"),
    DRAWBAR_OPTION("momentum", NUMBER, "0.9", "[0, 1)", "decay rate of the velocity"),
    NULL,
};
static const drawbar_option* const bad_default = DRAWBAR_OPTION("momentum", NUMBER, "2", "[0, 1)", "");
static const drawbar_slot* const slots[] = {DRAWBAR_SLOT("velocity", PER_ELEMENT), NULL};

typedef struct {
  float first_lr;
  int steps;
} Instance;

typedef struct {
  const drawbar_step* step;
  const drawbar_slice* const* slices;
  float lr;
  float momentum;
  float scale;
  int truncates;
  int rounds_at_random;
  int counts_from_slice;
  int64_t tasks_begun;
} Pass;

static float latest_momentum;
static int all_steps;

static drawbar_status create(const drawbar_setup* setup, void** instance) {
  Instance* self = calloc(1, sizeof(Instance));
  self->first_lr = (float)setup->options[LR]->number;
  latest_momentum = (float)setup->options[MOMENTUM]->number;
  *instance = self;
  return drawbar_ok();
}

static float gradient_at(const Pass* pass, const drawbar_slice* slice, int64_t i) {
  float value = 0;
  if (slice->gradient.type == DRAWBAR_BF16) {
    const uint32_t bits = (uint32_t)((const uint16_t*)slice->gradient.data)[i] << 16U;
    memcpy(&value, &bits, sizeof(value));
  } else {
    value = ((const float*)slice->gradient.data)[i];
  }
  return value * pass->scale;
}

static void move_weight(const Pass* pass, const drawbar_slice* slice, int64_t i, float change) {
  uint16_t* halves = slice->weight.data;
  uint32_t bits = slice->master != NULL ? 0 : (uint32_t)halves[i] << 16U;
  float weight = 0;
  memcpy(&weight, &bits, sizeof(bits));
  weight = slice->master != NULL ? (slice->master[i] -= change) : weight - change;
  if (slice->weight.type != DRAWBAR_BF16) return;
  memcpy(&bits, &weight, sizeof(bits));
  if (!pass->truncates) bits += 0x7FFFU + ((bits >> 16U) & 1U);
  halves[i] = (uint16_t)(bits >> 16U);
  if (!pass->rounds_at_random) return;
  const uint32_t index = (uint32_t)(pass->counts_from_slice ? i : slice->offset + i);
  halves[i] = drawbar_round_stochastically(
      weight, drawbar_random_bits(drawbar_random_key(0, pass->step->number, slice->parameter), index));
}

static int has_no_master(void) {
  return has_fault("rightly_no_master") || has_fault("rounds_to_nearest") || has_fault("bits_by_slice");
}

static void describe_needs(void* instance, const drawbar_parameter* parameter, drawbar_needs* needs) {
  (void)instance;
  (void)parameter;
  needs->no_master = has_no_master();
}

static float slice_factor(Pass* pass, const drawbar_slice* slice, int64_t index) {
  float squares = 0;
  for (int64_t i = 0; i < slice->count; ++i) squares += gradient_at(pass, slice, i) * gradient_at(pass, slice, i);
  if (has_fault("slice_norm")) return 1 / (1 + sqrtf(squares));
  if (has_fault("faint_slice_norm")) return 1e-5F / (1 + sqrtf(squares));
  if (has_fault("rare_slice_norm")) return pass->step->number % 50 == 0 ? 1 / (1 + sqrtf(squares)) : 1;
  if (has_fault("zero_division")) return squares > 0 ? 1 : 1 / squares;
  if (has_fault("task_order")) return __atomic_fetch_add(&pass->tasks_begun, 1, __ATOMIC_RELAXED) == index ? 1 : 0.5F;
  if (has_fault("large_tensors")) return slice->count > 1 << 18 ? NAN : 1;
  if (has_fault("climbs_when_large")) return slice->parameter->count > 1 << 20 ? -1 : 1;
  if (has_fault("climbs_late")) return pass->step->number > 700 ? -1 : 1;
  if (has_fault("counter_wraps")) return 255 / (float)(uint8_t)pass->step->number;
  if (has_fault("needs_dimensions")) return slice->parameter->shape[0] > 0 ? 1 : 0;
  if (has_fault("rightly_tiny_steps")) return 1e-9F;
  if (has_fault("rank_dependence")) return getenv("RANK")[0] == '1' ? 2 : 1;
  return 1;
}

static void update_rows(const Pass* pass, const drawbar_slice* slice) {
  const int64_t width = slice->row_width;
  if (has_fault("lazy_decay")) {
    for (int64_t i = 0; i < slice->count && slice->row_count == 0; ++i) slice->state[0][i] *= pass->momentum;
  }
  for (int64_t i = 0; i < slice->row_count * width; ++i) {
    if (has_fault("lazy_narrow") && i % width >= 1024) continue;
    const int64_t at = (slice->rows[i / width] * width) + (i % width);
    slice->state[0][at] = (pass->momentum * slice->state[0][at]) + gradient_at(pass, slice, i);
    if (has_fault("lazy_stale_weight")) {
      slice->master[at] -= pass->lr * slice->state[0][at];
    } else {
      move_weight(pass, slice, at, pass->lr * slice->state[0][at]);
    }
  }
}

static void update_slice(void* context, int64_t index) {
  Pass* pass = context;
  const drawbar_slice* slice = pass->slices[index];
  if (slice->row_width != 0) {
    update_rows(pass, slice);
    return;
  }
  const float rate = pass->lr * slice_factor(pass, slice, index);
  const int64_t count = has_fault("no_tail") ? slice->count / 8 * 8 : slice->count;
  for (int64_t i = 0; i < count; ++i) {
    slice->state[0][i] = (pass->momentum * slice->state[0][i]) + gradient_at(pass, slice, i);
    move_weight(pass, slice, i, rate * slice->state[0][i]);
  }
  for (int64_t i = 0; i < count && has_fault("blocks_by_slice") && slice->parameter->count > 4096; i += 256)
    slice->state[0][i] = 0;
  if (has_fault("overrun_on_one_row") && slice->parameter->dimensions == 2 && slice->parameter->shape[0] == 1 &&
      count > 1)
    slice->state[0][count] = 0;
  if (has_fault("write_past_end")) slice->state[0][count] = 0;
  if (has_fault("read_past_end")) (void)((volatile float*)slice->master)[count];
  if (has_fault("write_to_gradient")) memset(slice->gradient.data, 0, 2);
}

static drawbar_status update(void* instance, const drawbar_step* step, const drawbar_slice* const* slices,
                             int64_t count) {
  Instance* self = instance;
  Pass pass = {step,
               slices,
               (float)step->options[LR]->number,
               (float)step->options[MOMENTUM]->number,
               has_fault("no_scale") ? 1 : step->gradient_scale,
               has_fault("truncation"),
               has_no_master() && !has_fault("rounds_to_nearest"),
               has_fault("bits_by_slice"),
               0};
  if (has_fault("crash")) raise(SIGSEGV);
  if (has_fault("killed")) raise(SIGKILL);
  if (has_fault("hang")) pause();
  if (has_fault("slow") && step->number <= 6) poll(NULL, 0, 600);
  if (has_fault("exit")) exit(0);
  if (has_fault("chatter") && count == 0) puts("{");
  if (has_fault("rude_failure")) return drawbar_fail(DRAWBAR_FAILURE, "<b>\"&\xFF\n\x1B");
  if (has_fault("no_effect")) return drawbar_ok();
  if (has_fault("static_state")) pass.lr /= (float)++all_steps;
  if (has_fault("instance_state")) pass.lr /= (float)++self->steps;
  if (has_fault("static_options")) pass.momentum = latest_momentum;
  if (has_fault("fixed_rate")) pass.lr = self->first_lr;
  if (has_fault("unguarded_option")) pass.lr /= pass.momentum;
  step->host->parallel_for(count, update_slice, &pass);
  return drawbar_ok();
}

__attribute__((constructor)) static void on_load(void) {
  if (has_fault("crash_on_load")) raise(SIGSEGV);
}

const drawbar_plugin* drawbar_plugin_entry(void) {
  static drawbar_optimizer table = {.struct_size = sizeof(drawbar_optimizer),
                                    .state_schema = "broken/1",
                                    .slots = slots,
                                    .update_slices = update,
                                    .describe_needs = describe_needs};
  static const drawbar_plugin sound = {
      DRAWBAR_PLUGIN_HEADER,
      .kind = "optimizer",
      .version = "1",
      .summary = "",
      .capabilities = DRAWBAR_OPTIMIZER_BF16,
      .options = options,
      .create = create,
      .destroy = free,
  };
  drawbar_plugin* broken = renamed(&sound, &table);
  if (has_fault("lazy_decay") || has_fault("lazy_narrow") || has_fault("lazy_stale_weight"))
    broken->capabilities |= DRAWBAR_OPTIMIZER_SPARSE;
  if (has_fault("newer_major")) ++broken->abi_major;
  if (has_fault("newer_minor")) ++broken->abi_minor;
  if (has_fault("unknown_kind")) broken->kind = "toaster";
  if (has_fault("other_name")) broken->name = "other";
  if (has_fault("no_update")) table.update_slices = NULL;
  if (has_fault("bad_default")) options[MOMENTUM] = bad_default;
  return broken;
}
