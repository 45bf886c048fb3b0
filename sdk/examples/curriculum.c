/* A curriculum: the difficulty doubles every so many steps, from the minimum up to the maximum. */
#include <drawbar/abi/curriculum.h>
#include <math.h>
#include <stdlib.h>

enum { PERIOD };
static const drawbar_option* const options[] = {
    DRAWBAR_OPTION("period", INTEGER, "10", "[1, inf)", "steps at each difficulty"),
    NULL,
};

typedef struct {
  double period;
} Doubling;

static drawbar_status create(const drawbar_setup* setup, void** instance) {
  Doubling* self = malloc(sizeof(Doubling));
  if (self == NULL) return drawbar_fail(DRAWBAR_FAILURE, "out of memory");
  self->period = setup->options[PERIOD]->number;
  *instance = self;
  return drawbar_ok();
}

/* Keep no step counter here: after a resume, the first call may be for any step. */
static drawbar_status difficulty(void* instance, drawbar_lesson* lesson) {
  if (lesson->min_difficulty < 1) return drawbar_fail(DRAWBAR_BAD_INPUT, "raise \"min_difficulty\" to 1 or more");
  const double doublings = floor((double)(lesson->step - 1) / ((const Doubling*)instance)->period);
  lesson->difficulty = (int64_t)fmin((double)lesson->min_difficulty * exp2(doublings), (double)lesson->max_difficulty);
  return drawbar_ok();
}

static const drawbar_curriculum functions = {.struct_size = sizeof(drawbar_curriculum), .difficulty = difficulty};

static const drawbar_plugin plugin = {
    DRAWBAR_PLUGIN_HEADER,
    .kind = "curriculum",
    .name = "example",
    .version = "0.1.0",
    .summary = "a difficulty that doubles at fixed intervals",
    .options = options,
    .create = create,
    .destroy = free,
    .functions = &functions,
};

const drawbar_plugin* drawbar_plugin_entry(void) { return &plugin; }
