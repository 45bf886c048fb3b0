/* A scheduler: a linear warm-up, and then decay with the inverse square root of the step. */
#include <drawbar/abi/scheduler.h>
#include <math.h>
#include <stdlib.h>

enum { WARMUP_STEPS };
static const drawbar_option* const options[] = {
    DRAWBAR_OPTION("warmup_steps", INTEGER, "10", "[1, inf)", "the step with the highest rate"),
    NULL,
};

typedef struct {
  double warmup_steps;
} Schedule;

static drawbar_status create(const drawbar_setup* setup, void** instance) {
  Schedule* self = malloc(sizeof(Schedule));
  if (self == NULL) return drawbar_fail(DRAWBAR_FAILURE, "out of memory");
  self->warmup_steps = setup->options[WARMUP_STEPS]->number;
  *instance = self;
  return drawbar_ok();
}

/* Keep no step counter here: after a resume, the first call may be for any step. */
static drawbar_status schedule(void* instance, drawbar_rates* rates) {
  const Schedule* self = instance;
  const double progress = (double)rates->step / self->warmup_steps;
  rates->lr *= fmin(progress, 1 / sqrt(progress));
  return drawbar_ok();
}

static const drawbar_scheduler functions = {.struct_size = sizeof(drawbar_scheduler), .schedule = schedule};

static const drawbar_plugin plugin = {
    DRAWBAR_PLUGIN_HEADER,
    .kind = "scheduler",
    .name = "example",
    .version = "0.1.0",
    .summary = "warm-up, then inverse square root decay",
    .options = options,
    .create = create,
    .destroy = free,
    .functions = &functions,
};

const drawbar_plugin* drawbar_plugin_entry(void) { return &plugin; }
