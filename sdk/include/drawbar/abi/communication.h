/* Kind "communication": groups of ranks, and collectives on them. */
#ifndef DRAWBAR_ABI_COMMUNICATION_H
#define DRAWBAR_ABI_COMMUNICATION_H

#include "plugin.h"

/* The collectives, for a group of n ranks. `send` and `receive` have the same dtype and device, and overlap only as
 * stated. */
enum {
  DRAWBAR_BARRIER = 0,        /* no buffers */
  DRAWBAR_BROADCAST = 1,      /* in place, in `receive` */
  DRAWBAR_ALL_REDUCE = 2,     /* in place, in `receive` */
  DRAWBAR_REDUCE_SCATTER = 3, /* `send` is n parts the size of `receive`, which may be the rank's own part */
  DRAWBAR_ALL_GATHER = 4,     /* `receive` is n parts the size of `send`, which may be the rank's own part */
  DRAWBAR_ALL_TO_ALL = 5      /* both are n parts back to back, sized by `send_counts` and `receive_counts` */
};

/* A reduction gives bitwise identical results on every rank, and in every run. */
enum { DRAWBAR_SUM = 0, DRAWBAR_MAX = 1, DRAWBAR_MIN = 2 };

typedef struct drawbar_collective {
  size_t struct_size;
  int32_t kind;
  const char* tag; /* names the purpose; ranks with different tags get an error that names both */
  drawbar_buffer send;
  drawbar_buffer receive;
  int32_t reduction;
  int32_t root; /* the source of a broadcast, as a rank within the group */
  const int64_t* send_counts;
  const int64_t* receive_counts;
  void* stream; /* for device buffers: the collective runs after the work already queued on this stream */
} drawbar_collective;

/* Returns a collective with defaults in its other fields: the reduction is a sum, and the root is 0. */
static inline drawbar_collective drawbar_describe(int32_t kind, const char* tag, drawbar_buffer send,
                                                  drawbar_buffer receive) {
  const drawbar_collective made = {
      sizeof(drawbar_collective), kind, tag, send, receive, DRAWBAR_SUM, 0, NULL, NULL, NULL};
  return made;
}

typedef struct drawbar_world {
  size_t struct_size;
  int32_t rank;
  int32_t size;
  int32_t local_rank; /* the index among the ranks of this host */
  int32_t local_size;
  const char* id; /* the same on all ranks; differs between worlds that are alive at once */

  /* Returns a rank that is known to have exited, or -1. Poll it while waiting for other ranks. The pointer stays valid
   * for the life of the process, and any thread may call it. */
  int32_t (*departed_rank)(void);

  drawbar_device device; /* the device of this rank's model */

  /* Broadcasts rank 0's bytes, for a transport that cannot find its peers by itself. All ranks call it within
   * `join`. */
  drawbar_status (*share)(const struct drawbar_world* world, void* bytes, int64_t count);
} drawbar_world;

/* The plugin's own handle. It lasts as long as the instance. */
typedef struct drawbar_group drawbar_group;

/* The handle of a started collective, unique within its group. */
typedef int64_t drawbar_ticket;

/* Members start a group's collectives in the same order. Groups are independent: waiting in one must keep
 * the collectives of all the others moving. No call may wait for ever on a rank that has ended. After a
 * failure, only `release` and `destroy` need work. */
typedef struct drawbar_communication {
  size_t struct_size;

  /* Called once, before the others. Waits for all ranks, and returns the world group. */
  drawbar_status (*join)(void* instance, const drawbar_world* world, drawbar_group** group);

  /* Called by all members of `parent`, and waits for them. Each passes the members of its new group, as ascending ranks
   * of `parent` that include its own. A member's index in that list is its new rank. */
  drawbar_status (*split)(void* instance, drawbar_group* parent, const int32_t* members, int32_t count,
                          drawbar_group** group);

  /* Starts a collective without waiting for any rank. The two buffers are borrowed until its ticket is
   * done; the tag and the counts only for this call. */
  drawbar_status (*start)(void* instance, drawbar_group* group, const drawbar_collective* collective,
                          drawbar_ticket* ticket);

  /* Makes what progress it can without waiting, and sets `done`. A ticket that is done stays done. */
  drawbar_status (*test)(void* instance, drawbar_group* group, drawbar_ticket ticket, int32_t* done);

  /* Returns when the ticket is done. For buffers on a device it may return earlier, having made the collective's stream
   * wait; the ticket then counts as done, and a later call reports any failure. */
  drawbar_status (*wait)(void* instance, drawbar_group* group, drawbar_ticket ticket);

  /* Optional, as a pair. `allocate` sets `buffer->data` to 64-byte aligned memory that this transport moves faster than
   * other memory, or to NULL if it has none for that device. The host owns the memory until `release`. */
  drawbar_status (*allocate)(void* instance, drawbar_buffer* buffer);
  void (*release)(void* instance, void* data);
} drawbar_communication;

#endif
