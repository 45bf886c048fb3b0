/* A sharding: the parameters are dealt to the ranks like cards. A parameter's owner updates all of it and sends it
 * to the others. Gradients are summed, in the accumulation type, once backward has ended. */
#include <drawbar/abi/sharding.h>
#include <stdlib.h>

#define TRY(call)                                      \
  do {                                                 \
    const drawbar_status status = (call);              \
    if (status.code != DRAWBAR_SUCCESS) return status; \
  } while (0)

typedef struct {
  const drawbar_replicas* replicas;
  int32_t owner;
  drawbar_buffer weight;
  drawbar_buffer gradient;
} Card;

typedef struct {
  const drawbar_plan* plan;
  Card* cards; /* one for each parameter */
  int32_t is_first;
  int32_t is_last;
} Deal;

static drawbar_status create(const drawbar_setup* setup, void** instance) {
  (void)setup;
  *instance = calloc(1, sizeof(Deal));
  return *instance != NULL ? drawbar_ok() : drawbar_fail(DRAWBAR_FAILURE, "out of memory");
}

static void destroy(void* instance) {
  free(((Deal*)instance)->cards);
  free(instance);
}

static drawbar_status deal_card(const drawbar_plan* plan, int64_t parameter, Card* card) {
  const drawbar_sharding_host* host = plan->host;
  const int64_t count = plan->parameters[parameter]->count;
  TRY(host->allocate(host->engine, plan->types->weight, count, DRAWBAR_MEMORY_DEVICE, &card->weight));
  TRY(host->allocate(host->engine, plan->types->accumulation, count, DRAWBAR_MEMORY_EXCHANGE, &card->gradient));
  TRY(host->place_weight(host->engine, parameter, card->weight));
  const drawbar_claim claim = {.struct_size = sizeof(drawbar_claim),
                               .parameter = parameter,
                               .primary = 1,
                               .weight = card->weight,
                               .gradient = card->gradient};
  return card->owner == card->replicas->rank ? host->claim(host->engine, &claim) : drawbar_ok();
}

static drawbar_status make_plan(void* instance, const drawbar_plan* plan) {
  Deal* self = instance;
  self->plan = plan;
  self->cards = calloc((size_t)plan->parameter_count, sizeof(Card));
  if (self->cards == NULL) return drawbar_fail(DRAWBAR_FAILURE, "out of memory");
  for (int64_t set = 0; set < plan->replicas_count; ++set) {
    const drawbar_replicas* replicas = plan->replicas[set];
    for (int64_t i = 0; i < replicas->parameter_count; ++i) {
      Card* card = &self->cards[replicas->parameters[i]];
      card->replicas = replicas;
      card->owner = (int32_t)(i % replicas->size);
      TRY(deal_card(plan, replicas->parameters[i], card));
    }
  }
  return drawbar_ok();
}

/* Runs an in-place collective for one parameter, and waits for it. */
static drawbar_status run(const Deal* self, int64_t parameter, drawbar_channel* channel, int32_t kind,
                          drawbar_buffer buffer) {
  const drawbar_sharding_host* host = self->plan->host;
  const drawbar_collective collective = {
      .struct_size = sizeof(drawbar_collective),
      .kind = kind,
      .tag = self->plan->parameters[parameter]->name,
      .receive = buffer,
      .reduction = DRAWBAR_SUM,
      .root = self->cards[parameter].owner,
  };
  drawbar_ticket ticket = 0;
  TRY(host->start(host->engine, channel, &collective, &ticket));
  return host->wait(host->engine, channel, ticket);
}

static drawbar_status backward_begin(void* instance, int32_t first, int32_t last) {
  Deal* self = instance;
  self->is_first = first;
  self->is_last = last;
  return drawbar_ok();
}

/* To overlap with backward, start collectives here: in one order on all ranks, and without waiting. */
static drawbar_status gradient_ready(void* instance, int64_t parameter) {
  (void)instance;
  (void)parameter;
  return drawbar_ok();
}

static drawbar_status backward_end(void* instance) {
  const Deal* self = instance;
  const drawbar_sharding_host* host = self->plan->host;
  for (int64_t i = 0; i < self->plan->parameter_count; ++i) {
    const Card* card = &self->cards[i];
    TRY(host->read_gradient(host->engine, i, 0, card->gradient, !self->is_first));
    if (self->is_last) TRY(run(self, i, card->replicas->gradient_channel, DRAWBAR_ALL_REDUCE, card->gradient));
  }
  return drawbar_ok();
}

static drawbar_status publish(void* instance) {
  const Deal* self = instance;
  for (int64_t i = 0; i < self->plan->parameter_count; ++i) {
    TRY(run(self, i, self->cards[i].replicas->weight_channel, DRAWBAR_BROADCAST, self->cards[i].weight));
  }
  return drawbar_ok();
}

static const drawbar_sharding functions = {
    .struct_size = sizeof(drawbar_sharding),
    .plan = make_plan,
    .backward_begin = backward_begin,
    .gradient_ready = gradient_ready,
    .backward_end = backward_end,
    .publish = publish,
};

static const drawbar_plugin plugin = {
    DRAWBAR_PLUGIN_HEADER,
    .kind = "sharding",
    .name = "example",
    .version = "0.1.0",
    .summary = "each parameter is updated whole by one rank",
    .create = create,
    .destroy = destroy,
    .functions = &functions,
};

const drawbar_plugin* drawbar_plugin_entry(void) { return &plugin; }
