/* A basic optimizer: RMSProp with bias correction and decoupled weight decay. The host calls `update` on tiles of
 * any size, on many threads, so everything that must last goes into a slot. */
#include <drawbar/abi/optimizer.h>
#include <math.h>

/* The keys of "params" in the config. The enum follows the table's order. */
enum { LR, BETA, EPS, WEIGHT_DECAY };
static const drawbar_option* const options[] = {
    DRAWBAR_OPTION("lr", NUMBER, "0.001", "[0, inf)", "learning rate"),
    DRAWBAR_OPTION("beta", NUMBER, "0.99", "[0, 1)", "decay rate of the mean square"),
    DRAWBAR_OPTION("eps", NUMBER, "1e-8", "(0, inf)", "added to the denominator"),
    DRAWBAR_OPTION("weight_decay", NUMBER, "0", "[0, inf)", "strength of the weight decay"),
    NULL,
};

/* The optimizer's state, which starts at zero. */
enum { SQUARE };
static const drawbar_slot* const slots[] = {DRAWBAR_SLOT("square", PER_ELEMENT), NULL};

static void update(void* instance, const drawbar_step* step, const drawbar_tile* tile) {
  (void)instance;
  const float lr = (float)step->options[LR]->number;
  const float beta = (float)step->options[BETA]->number;
  const float eps = (float)step->options[EPS]->number;
  const float decay = (float)step->options[WEIGHT_DECAY]->number;
  const float correction = 1 / (1 - powf(beta, (float)step->number));
  const float* gradient = tile->gradient;
  float* weight = tile->weight;
  float* square = tile->state[SQUARE];

  for (int64_t i = 0; i < tile->count; ++i) {
    square[i] = (beta * square[i]) + ((1 - beta) * gradient[i] * gradient[i]);
    weight[i] -= lr * ((gradient[i] / (sqrtf(square[i] * correction) + eps)) + (decay * weight[i]));
  }
}

static const drawbar_optimizer functions = {
    .struct_size = sizeof(drawbar_optimizer),
    .state_schema = "example/1",
    .slots = slots,
    .update_tile = update,
};

static const drawbar_plugin plugin = {
    DRAWBAR_PLUGIN_HEADER,
    .kind = "optimizer",
    .name = "example",
    .version = "0.1.0",
    .summary = "RMSProp with decoupled weight decay",
    .options = options,
    .functions = &functions,
};

const drawbar_plugin* drawbar_plugin_entry(void) { return &plugin; }
