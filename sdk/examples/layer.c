/* A layer: the activation y = x * sigmoid(beta * x), for fp32 in host memory. A program runs it with
 * drawbar::Layer(config, "example").apply("swish", {x}). */
#include <drawbar/abi/layer.h>
#include <math.h>
#include <stdlib.h>

enum { BETA };
static const drawbar_option* const options[] = {
    DRAWBAR_OPTION("beta", NUMBER, "1", NULL, "how sharply it bends"),
    NULL,
};

typedef struct {
  float beta;
} Swish;

static drawbar_status create(const drawbar_setup* setup, void** instance) {
  Swish* self = malloc(sizeof(Swish));
  if (self == NULL) return drawbar_fail(DRAWBAR_FAILURE, "out of memory");
  self->beta = (float)setup->options[BETA]->number;
  *instance = self;
  return drawbar_ok();
}

/* Makes an fp32 tensor, and gives it as the first result. Its memory can be filled until the call returns. */
static drawbar_status give_new(const drawbar_call* call, const int64_t* shape, int64_t dimensions, float** values) {
  const drawbar_tensor* made = NULL;
  const drawbar_device host_memory = {DRAWBAR_CPU, 0};
  const drawbar_status status = call->host->make(call->frame, DRAWBAR_FP32, host_memory, shape, dimensions, &made);
  if (status.code != DRAWBAR_SUCCESS) return status;
  *values = made->buffer.data;
  return call->host->give(call->frame, 0, made, NULL);
}

static drawbar_status forward(void* instance, const drawbar_call* call) {
  const drawbar_tensor* input = call->inputs.count == 1 ? call->inputs.items[0] : NULL;
  if (input == NULL || input->buffer.type != DRAWBAR_FP32 || input->buffer.device.type != DRAWBAR_CPU)
    return drawbar_fail(DRAWBAR_BAD_INPUT, "it takes one fp32 tensor on the CPU");
  float* y = NULL;
  const drawbar_status status = give_new(call, input->shape, input->dimensions, &y);
  if (status.code != DRAWBAR_SUCCESS) return status;
  const float beta = ((const Swish*)instance)->beta;
  const float* x = input->buffer.data;
  for (int64_t i = 0; i < input->buffer.count; ++i) y[i] = x[i] / (1 + expf(-beta * x[i]));
  return call->host->keep(call->frame, input);
}

static drawbar_status backward(void* instance, const drawbar_call* call) {
  const drawbar_tensor* input = call->kept.items[0];
  float* dx = NULL;
  const drawbar_status status = give_new(call, input->shape, input->dimensions, &dx);
  if (status.code != DRAWBAR_SUCCESS) return status;
  const float beta = ((const Swish*)instance)->beta;
  const float* x = input->buffer.data;
  const float* dy = call->gradients.items[0]->buffer.data;
  for (int64_t i = 0; i < input->buffer.count; ++i) {
    const float sigmoid = 1 / (1 + expf(-beta * x[i]));
    dx[i] = dy[i] * sigmoid * (1 + (beta * x[i] * (1 - sigmoid)));
  }
  return drawbar_ok();
}

static drawbar_status sample(void* instance, const drawbar_call* call) {
  (void)instance;
  const int64_t count = 9;
  float* x = NULL;
  const drawbar_status status = give_new(call, &count, 1, &x);
  for (int64_t i = 0; status.code == DRAWBAR_SUCCESS && i < count; ++i) x[i] = (float)(i - 4) / 2;
  return status;
}

static const drawbar_operation swish = {sizeof(drawbar_operation), "swish", forward, backward, sample};
static const drawbar_operation* const operations[] = {&swish, NULL};
static const drawbar_layer functions = {.struct_size = sizeof(drawbar_layer), .operations = operations};

static const drawbar_plugin plugin = {
    DRAWBAR_PLUGIN_HEADER,
    .kind = "layer",
    .name = "example",
    .version = "0.1.0",
    .summary = "the swish activation",
    .options = options,
    .create = create,
    .destroy = free,
    .functions = &functions,
};

const drawbar_plugin* drawbar_plugin_entry(void) { return &plugin; }
