#define EXAMPLE "examples/sharding.c"
#include "fault.h"

static const drawbar_option* const options[] = {DRAWBAR_OPTION("lazy", BOOL, "false", NULL, ""),
                                                DRAWBAR_OPTION("shard_size", INTEGER, "0", "[0, 8]", ""), NULL};
static int is_lazy;
static int has_pairs;
static drawbar_channel* pair;
static const drawbar_sharding_host* real_host;

static drawbar_status broken_create(const drawbar_setup* setup, void** instance) {
  is_lazy = setup->options[0]->number != 0;
  has_pairs = setup->options[1]->number == 2;
  return create(setup, instance);
}

static drawbar_status broken_claim(drawbar_engine* engine, const drawbar_claim* given) {
  drawbar_claim claim = *given;
  if (has_fault("gap") && claim.weight.count > 1) claim.gradient.count = --claim.weight.count;
  return real_host->claim(engine, &claim);
}

static drawbar_status broken_allocate(drawbar_engine* engine, drawbar_type type, int64_t count, int32_t memory,
                                      drawbar_buffer* buffer) {
  return real_host->allocate(engine, has_fault("only_fp32") ? DRAWBAR_FP32 : type, count, memory, buffer);
}

static drawbar_status broken_start(drawbar_engine* engine, drawbar_channel* channel,
                                   const drawbar_collective* collective, drawbar_ticket* ticket) {
  if (pair == NULL || collective->kind != DRAWBAR_ALL_REDUCE)
    return real_host->start(engine, channel, collective, ticket);
  drawbar_ticket in_pair = 0;
  TRY(real_host->start(engine, pair, collective, &in_pair));
  TRY(real_host->wait(engine, pair, in_pair));
  const drawbar_collective barrier = {.struct_size = sizeof(drawbar_collective), .kind = DRAWBAR_BARRIER, .tag = ""};
  return real_host->start(engine, channel, &barrier, ticket);
}

static drawbar_status broken_plan(void* instance, const drawbar_plan* given) {
  static drawbar_sharding_host host;
  static drawbar_plan plan;
  real_host = given->host;
  host = *given->host;
  host.claim = broken_claim;
  host.allocate = broken_allocate;
  host.start = broken_start;
  if (has_fault("sums_in_pairs") && has_pairs) {
    const drawbar_replicas* all = given->replicas[0];
    const int32_t members[] = {all->rank / 2 * 2, (all->rank / 2 * 2) + 1};
    TRY(host.split(host.engine, all->gradient_channel, members, 2, &pair));
  }
  plan = *given;
  plan.host = &host;
  if (has_fault("one_set")) plan.replicas_count = 1;
  TRY(make_plan(instance, &plan));
  const Card* card = ((Deal*)instance)->cards;
  const drawbar_claim again = {sizeof(drawbar_claim), 0, 0, 1, card->weight, card->gradient, 0};
  return has_fault("two_primaries") && card->replicas->rank == 1 ? host.claim(host.engine, &again) : drawbar_ok();
}

static drawbar_status broken_begin(void* instance, int32_t first, int32_t last) {
  return backward_begin(instance, first || has_fault("overwrites"), last && !has_fault("no_reduction"));
}

/* The barrier has no tag, so it succeeds for as long as all ranks get equally many gradients. */
static drawbar_status broken_ready(void* instance, int64_t parameter) {
  if (!has_fault("waits_in_backward")) return drawbar_ok();
  const drawbar_collective barrier = {.struct_size = sizeof(drawbar_collective), .kind = DRAWBAR_BARRIER, .tag = ""};
  drawbar_channel* channel = ((Deal*)instance)->cards[parameter].replicas->gradient_channel;
  drawbar_ticket ticket = 0;
  TRY(real_host->start(real_host->engine, channel, &barrier, &ticket));
  return real_host->wait(real_host->engine, channel, ticket);
}

static drawbar_status broken_end(void* instance) {
  return has_fault("unguarded_option") && is_lazy ? drawbar_fail(DRAWBAR_FAILURE, "too lazy") : backward_end(instance);
}

static drawbar_status broken_publish(void* instance) {
  return has_fault("no_publish") ? drawbar_ok() : publish(instance);
}

static drawbar_status broken_enter(void* instance, int64_t unit, int32_t in_backward) {
  if (!has_fault("gone_in_backward") || !in_backward) return drawbar_ok();
  return real_host->withdraw_weight(real_host->engine, ((Deal*)instance)->plan->units[unit]->parameters[1]);
}

static drawbar_status broken_exit(void* instance, int64_t unit) {
  (void)instance;
  (void)unit;
  return drawbar_ok();
}

const drawbar_plugin* drawbar_plugin_entry(void) {
  static const drawbar_sharding table = {sizeof(drawbar_sharding), broken_plan,  broken_begin, broken_ready, broken_end,
                                         broken_publish,           broken_enter, broken_exit};
  drawbar_plugin* broken = renamed(&plugin, &table);
  broken->options = options;
  broken->create = broken_create;
  if (has_fault("false_capability")) broken->capabilities = DRAWBAR_SHARDING_KEEPS_WHOLE_PARAMETERS;
  return broken;
}
