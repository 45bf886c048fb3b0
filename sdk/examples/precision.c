/* A precision: fp16 weights with gradients summed in fp32, and a loss scale that halves at each overflow and
 * doubles after a run of clean steps. */
#include <drawbar/abi/precision.h>
#include <stdlib.h>

enum { FIRST_SCALE, WINDOW };
static const drawbar_option* const options[] = {
    DRAWBAR_OPTION("first_scale", NUMBER, "1024", "[1, 1e38]", "the loss scale of the first step"),
    DRAWBAR_OPTION("window", INTEGER, "200", "[1, inf)", "clean steps after which the scale doubles"),
    NULL,
};

typedef struct {
  const drawbar_host* host;
  double window;
  double scale;
  double clean_steps;
} Scaler;

static drawbar_status create(const drawbar_setup* setup, void** instance) {
  Scaler* self = malloc(sizeof(Scaler));
  if (self == NULL) return drawbar_fail(DRAWBAR_FAILURE, "out of memory");
  *self = (Scaler){setup->host, setup->options[WINDOW]->number, setup->options[FIRST_SCALE]->number, 0};
  *instance = self;
  return drawbar_ok();
}

static drawbar_status choose_types(void* instance, drawbar_device device, drawbar_types* types) {
  const Scaler* self = instance;
  types->weight = DRAWBAR_FP16;
  types->compute = self->host->has_fast_matmul(device, DRAWBAR_FP16) ? DRAWBAR_FP16 : DRAWBAR_FP32;
  types->accumulation = DRAWBAR_FP32;
  types->reduction = DRAWBAR_FP32;
  return drawbar_ok();
}

static double loss_scale(void* instance) { return ((const Scaler*)instance)->scale; }

static drawbar_status judge_step(void* instance, int32_t overflow, int32_t* skip) {
  Scaler* self = instance;
  *skip = overflow;
  if (overflow) {
    if (self->scale <= 1) return drawbar_fail(DRAWBAR_FAILURE, "the gradients overflow even at a loss scale of 1");
    self->scale /= 2;
    self->clean_steps = 0;
  } else if (++self->clean_steps >= self->window && self->scale < 1e38) {
    self->scale *= 2;
    self->clean_steps = 0;
  }
  return drawbar_ok();
}

static void save(void* instance, double* state) {
  const Scaler* self = instance;
  state[0] = self->scale;
  state[1] = self->clean_steps;
}

static drawbar_status load(void* instance, const double* state) {
  Scaler* self = instance;
  self->scale = state[0];
  self->clean_steps = state[1];
  return drawbar_ok();
}

static const drawbar_precision functions = {
    .struct_size = sizeof(drawbar_precision),
    .choose_types = choose_types,
    .loss_scale = loss_scale,
    .judge_step = judge_step,
    .state_count = 2,
    .save = save,
    .load = load,
};

static const drawbar_plugin plugin = {
    DRAWBAR_PLUGIN_HEADER,
    .kind = "precision",
    .name = "example",
    .version = "0.1.0",
    .summary = "fp16 with fp32 sums and a simple loss scale",
    .options = options,
    .create = create,
    .destroy = free,
    .functions = &functions,
};

const drawbar_plugin* drawbar_plugin_entry(void) { return &plugin; }
