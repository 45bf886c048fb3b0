/* The vocabulary of Drawbar's plugin ABI: versions, status, types and buffers.
 *
 * Rules for every header in this folder:
 * - A struct that begins with `struct_size` only ever grows at its end. Its writer sets the size it was
 *   compiled with. A new field starts at or beyond the old size, never in its padding, and zero in it means what
 *   its absence did. The structs that have no size never change.
 * - A minor version may add constants. A plugin fails a call with one that it does not know.
 * - A plugin returns the failure of a host function that it called. That ends the run.
 * - Lists of sized structs are arrays of pointers.
 * - A pointer passed to a function is borrowed until that function returns, unless its comment says more.
 * - Calls on one instance never overlap, though they may come from different threads, unless a comment says
 *   "concurrently". Two instances may be called at the same time, so keep no mutable static state.
 * - No exception and no longjmp may cross the boundary. */
#ifndef DRAWBAR_ABI_BASE_H
#define DRAWBAR_ABI_BASE_H

#include <stddef.h>
#include <stdint.h>

/* A host loads any plugin with its own major version and a minor version no higher than its own. */
/* NOLINTBEGIN(modernize-macro-to-enum): for use in #if */
#define DRAWBAR_ABI_MAJOR 1
#define DRAWBAR_ABI_MINOR 1
/* NOLINTEND(modernize-macro-to-enum) */

enum {
  DRAWBAR_SUCCESS = 0,
  DRAWBAR_FAILURE = 1,
  DRAWBAR_BAD_INPUT = 2,   /* the user can fix it in the config */
  DRAWBAR_PEER_FAILURE = 3 /* a consequence of another rank's end */
};

/* `message` belongs to the callee and lasts until the caller's thread next calls it. */
typedef struct drawbar_status {
  int32_t code;
  const char* message;
} drawbar_status;

static inline drawbar_status drawbar_fail(int32_t code, const char* message) {
  const drawbar_status status = {code, message};
  return status;
}

static inline drawbar_status drawbar_ok(void) { return drawbar_fail(DRAWBAR_SUCCESS, ""); }

/* DLPack's DLDataType as one number: code | bits << 8 | lanes << 16. */
typedef uint32_t drawbar_type;
enum {
  DRAWBAR_INT32 = 0x12000,
  DRAWBAR_INT64 = 0x14000,
  DRAWBAR_UINT8 = 0x10801,
  DRAWBAR_FP16 = 0x11002,
  DRAWBAR_FP32 = 0x12002,
  DRAWBAR_FP64 = 0x14002,
  DRAWBAR_BF16 = 0x11004
};

static inline int64_t drawbar_type_bytes(drawbar_type type) { return (int64_t)((type >> 8U) & 0xFFU) / 8; }

/* DLPack's DLDevice. */
enum { DRAWBAR_CPU = 1, DRAWBAR_CUDA = 2 };
typedef struct drawbar_device {
  int32_t type;
  int32_t index;
} drawbar_device;

/* Contiguous elements, aligned only to their own size. `data` may be NULL when `count` is 0. */
typedef struct drawbar_buffer {
  void* data;
  int64_t count; /* elements, not bytes */
  drawbar_type type;
  drawbar_device device;
} drawbar_buffer;

static inline drawbar_buffer drawbar_subrange(drawbar_buffer buffer, int64_t offset, int64_t count) {
  if (offset != 0) {
    buffer.data = (char*)buffer.data + (offset * drawbar_type_bytes(buffer.type));
  }
  buffer.count = count;
  return buffer;
}

/* `rows` rows of `width` elements, each `stride` elements after the one before. */
typedef struct drawbar_matrix {
  drawbar_buffer buffer;
  int64_t rows;
  int64_t width;
  int64_t stride;
} drawbar_matrix;

/* A trainable tensor, flattened in row-major order. It lasts as long as any instance that is shown it. Of a tensor
 * that is cut over a tensor-parallel group, a sharding is shown the rank's part. An optimizer is shown the whole, and
 * its offsets then count through the parts one after another. */
typedef struct drawbar_parameter {
  size_t struct_size;
  const char* name;
  const int64_t* shape;
  int64_t dimensions;
  int64_t count;
} drawbar_parameter;

#endif
