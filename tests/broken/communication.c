#define EXAMPLE "examples/communication.c"
#include "fault.h"

static drawbar_status broken_join(void* instance, const drawbar_world* world, drawbar_group** group) {
  if (has_fault("unguarded_option") && ((Transport*)instance)->timeout == 1)
    return drawbar_fail(DRAWBAR_FAILURE, "too soon");
  return join(instance, world, group);
}

static drawbar_status broken_split(void* instance, drawbar_group* parent, const int32_t* members, int32_t count,
                                   drawbar_group** group) {
  *group = parent;
  return has_fault("no_groups") ? drawbar_ok() : split(instance, parent, members, count, group);
}

static void* latest_allocation;

/* Whether start or wait is the first to notice a rank's end depends on timing, so both go through this. */
static drawbar_status unless_it_hangs(drawbar_status status) {
  if (has_fault("waits_for_the_dead") && status.code == DRAWBAR_PEER_FAILURE) pause();
  return status;
}

static drawbar_status broken_wait(void* instance, drawbar_group* group, drawbar_ticket ticket) {
  return unless_it_hangs(wait_for_ticket(instance, group, ticket));
}

/* This is not a fault. It logs each collective, for the tests that check what the engine sends. */
static void log_traffic(const drawbar_collective* collective) {
  const char* name = getenv("TRAFFIC_LOG");
  FILE* log = name != NULL ? fopen(name, "a") : NULL;
  if (log == NULL) return;
  fprintf(log, "%s: %lld, %lld\n", collective->tag, (long long)collective->send.count,
          (long long)collective->receive.count);
  fclose(log);
}

static drawbar_status broken_start(void* instance, drawbar_group* group, const drawbar_collective* given,
                                   drawbar_ticket* ticket) {
  drawbar_collective collective = *given;
  const drawbar_buffer out = collective.receive;
  log_traffic(given);
  if (has_fault("ignores_root")) collective.root = 0;
  if (has_fault("ignores_tags")) collective.tag = "";
  if (has_fault("bf16_as_fp16") && out.type == DRAWBAR_BF16)
    collective.send.type = collective.receive.type = DRAWBAR_FP16;
  if (has_fault("dirty_memory") && out.data == latest_allocation && out.count > 0) *(float*)out.data = 99;
  const drawbar_status status = unless_it_hangs(start(instance, group, &collective, ticket));
  if (status.code != DRAWBAR_SUCCESS || !(has_fault("blocking_start") || has_fault("own_rounding"))) return status;

  /* Whole numbers are left alone, so that only a comparison of bits can tell. */
  const drawbar_status waited = wait_for_ticket(instance, group, *ticket);
  float* first = out.data;
  if (has_fault("own_rounding") && group->rank == 1 && out.type == DRAWBAR_FP32 && out.count > 0 &&
      *first != floorf(*first)) {
    *first = nextafterf(*first, 0);
  }
  return waited;
}

static drawbar_status allocate(void* instance, drawbar_buffer* buffer) {
  (void)instance;
  buffer->data = latest_allocation = aligned_alloc(64, (size_t)(buffer->count + 64) / 64 * 64 * sizeof(double));
  return drawbar_ok();
}

static void release(void* instance, void* data) {
  (void)instance;
  free(data);
}

const drawbar_plugin* drawbar_plugin_entry(void) {
  static const drawbar_communication table = {sizeof(drawbar_communication),
                                              broken_join,
                                              broken_split,
                                              broken_start,
                                              test_ticket,
                                              broken_wait,
                                              allocate,
                                              release};
  return renamed(&plugin, &table);
}
