/* What every plugin has, whatever its kind: one exported function, a descriptor and an option table. */
#ifndef DRAWBAR_ABI_PLUGIN_H
#define DRAWBAR_ABI_PLUGIN_H

#include "base.h"
#include "host.h"

enum {
  DRAWBAR_OPTION_NUMBER = 0,
  DRAWBAR_OPTION_INTEGER = 1,
  DRAWBAR_OPTION_BOOL = 2,
  DRAWBAR_OPTION_TEXT = 3,
  DRAWBAR_OPTION_PAIR = 4,   /* a list of two numbers */
  DRAWBAR_OPTION_NUMBERS = 5 /* a list of one or more numbers; a lone number counts as a list */
};

/* One key of the plugin's "params" block. The host checks the user's JSON against it. */
typedef struct drawbar_option {
  size_t struct_size;
  const char* name;
  int32_t type;
  const char* default_json; /* such as "[0.9, 0.999]"; "null" if it may stay unset; NULL if it is required */
  const char* range;        /* an interval such as "[0, 1)" or "(0, inf)"; for text, "a|b"; NULL for any */
  const char* help;
} drawbar_option;

/* An option's value. A plugin gets one for each option, in its table's order, followed by NULL. */
typedef struct drawbar_value {
  size_t struct_size;
  const char* name;
  int32_t is_set; /* 0 only where the default is "null" */
  double number;  /* also integers, and booleans as 0 or 1 */
  const char* text;
  const double* numbers;
  int64_t count; /* of `numbers` */
} drawbar_value;

typedef struct drawbar_setup {
  size_t struct_size;
  const drawbar_host* host; /* lasts as long as the process */
  const drawbar_value* const* options;
} drawbar_setup;

/* Capability of an optimizer, a layer or a transport: it also takes buffers on a CUDA device, and orders its work on
 * them with the stream of the call. Without it, the plugin only ever sees host memory, and the host copies. The flags
 * of the kinds use the lower 32 bits. */
#define DRAWBAR_TAKES_CUDA (UINT64_C(1) << 32U)

/* The descriptor, and all that it points to, is static and constant. */
typedef struct drawbar_plugin {
  size_t struct_size;
  uint32_t abi_major;
  uint32_t abi_minor;
  const char* kind;                     /* such as "optimizer": the name of a header in this folder */
  const char* name;                     /* of a-z, 0-9 and _; the file is named <kind>_<name>.so */
  const char* version;                  /* the plugin's own */
  const char* summary;                  /* one line */
  uint64_t capabilities;                /* flags from the kind's header */
  const drawbar_option* const* options; /* ends with NULL; may be NULL */

  /* Optional; without it the instance is NULL. Makes an instance that the plugin owns until `destroy`, or
   * refuses a combination of options with DRAWBAR_BAD_INPUT. The host also calls it just to check a
   * config, so it must be quick and must not wait for other ranks. */
  drawbar_status (*create)(const drawbar_setup* setup, void** instance);

  /* Optional. The last call on an instance. It must not wait for other ranks. */
  void (*destroy)(void* instance);

  const void* functions; /* the kind's table, such as a drawbar_optimizer */

  /* Optional. Fails, with the reason, if the plugin cannot work on this machine, as for want of a driver. `create` must
   * succeed even then, so that a config can be checked anywhere. */
  drawbar_status (*probe)(void);
} drawbar_plugin;

/* The first three fields of a descriptor. */
#define DRAWBAR_PLUGIN_HEADER \
  .struct_size = sizeof(drawbar_plugin), .abi_major = DRAWBAR_ABI_MAJOR, .abi_minor = DRAWBAR_ABI_MINOR

#ifndef __cplusplus
/* One entry of an option table: DRAWBAR_OPTION("lr", NUMBER, "1e-3", "[0, inf)", "learning rate"). */
#define DRAWBAR_OPTION(name, type, default_json, range, help) \
  (&(const drawbar_option){sizeof(drawbar_option), name, DRAWBAR_OPTION_##type, default_json, range, help})
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The one symbol that a plugin exports. Called on any thread, any number of times. Plugins are never
 * unloaded. */
__attribute__((visibility("default"))) const drawbar_plugin* drawbar_plugin_entry(void);

#ifdef __cplusplus
}
#endif

#endif
