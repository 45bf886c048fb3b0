/* A transport for one host, built to be plain and not fast. Each group has a Unix socket between every two members. For
 * each collective a member sends its whole input to all, and then computes its own result. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier): the C library's switch for struct ucred */
#include <drawbar/abi/communication.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { TIMEOUT_S };
static const drawbar_option* const options[] = {
    DRAWBAR_OPTION("timeout_s", NUMBER, "600", "(0, inf)", "how long a rank waits for the others"),
    NULL,
};

/* The header that precedes each message's data. */
typedef struct {
  int64_t bytes;
  char what[160]; /* the collective, which must be the same on all members */
} Header;

/* Bytes go in at `end` and come out at `begin`. */
typedef struct {
  char* data;
  size_t begin, end, capacity;
} Queue;

typedef struct {
  int socket; /* -1 for the rank itself */
  int has_ended;
  Queue out, in;
} Peer;

typedef struct Job {
  drawbar_collective collective;
  char what[160];
  struct Job* next;
} Job;

struct drawbar_group {
  char name[80];
  int32_t rank, size, splits;
  Peer* peers;
  Job *oldest, *newest;
  drawbar_ticket started, finished;
  drawbar_group* next;
};

typedef struct {
  double timeout;
  int32_t (*departed_rank)(void);
  drawbar_group* groups;
  char message[512];
} Transport;

static void* or_abort(void* memory) {
  if (memory == NULL) abort();
  return memory;
}

/* Makes room for `bytes` more, and returns where they go. */
static char* reserve(Queue* queue, size_t bytes) {
  if (queue->begin > 0 && queue->end + bytes > queue->capacity) {
    memmove(queue->data, queue->data + queue->begin, queue->end - queue->begin);
    queue->end -= queue->begin;
    queue->begin = 0;
  }
  if (queue->end + bytes > queue->capacity) {
    queue->capacity = 2 * (queue->end + bytes);
    queue->data = or_abort(realloc(queue->data, queue->capacity));
  }
  return queue->data + queue->end;
}

static void append(Queue* queue, const void* data, size_t bytes) {
  if (bytes > 0) memcpy(reserve(queue, bytes), data, bytes);
  queue->end += bytes;
}

/* Returns the data of the oldest message, or NULL if it has not fully arrived. */
static const char* peek_message(const Queue* queue, Header* header) {
  if (queue->end - queue->begin < sizeof(Header)) return NULL;
  memcpy(header, queue->data + queue->begin, sizeof(Header));
  return queue->end - queue->begin - sizeof(Header) >= (size_t)header->bytes
             ? queue->data + queue->begin + sizeof(Header)
             : NULL;
}

/* Sends and receives as much as the socket allows without blocking. Returns whether any bytes moved. */
static int pump(Peer* peer) {
  enum { MOST = 1 << 18 };
  if (peer->socket < 0 || peer->has_ended) return 0;
  const size_t waiting = peer->out.end - peer->out.begin;
  const ssize_t sent =
      waiting > 0 ? send(peer->socket, peer->out.data + peer->out.begin, waiting, MSG_DONTWAIT | MSG_NOSIGNAL) : 0;
  if (sent > 0) peer->out.begin += (size_t)sent;
  const ssize_t got = recv(peer->socket, reserve(&peer->in, MOST), MOST, MSG_DONTWAIT);
  if (got > 0) peer->in.end += (size_t)got;
  peer->has_ended = got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR);
  return sent > 0 || got > 0;
}

/* Decodes a 16-bit float with one sign bit, `exponent_bits` for the exponent, and the rest for the fraction. */
static double from_16_bits(uint16_t bits, int exponent_bits) {
  const int fraction_bits = 15 - exponent_bits;
  const int highest = (1 << exponent_bits) - 1;
  const int exponent = (bits >> fraction_bits) & highest;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  double size = ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                      (exponent > 0 ? exponent : 1) - (highest / 2) - fraction_bits);
  if (exponent == highest) size = fraction != 0 ? NAN : INFINITY;
  return bits >> 15 ? -size : size;
}

static uint16_t to_16_bits(double value, int exponent_bits) {
  const int fraction_bits = 15 - exponent_bits;
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const double infinity = ldexp((2 * bias) + 1, fraction_bits);
  const int exponent = (int)fmin(fmax(logb(value), 1 - bias), bias);
  const double bits =
      ldexp(exponent + bias - 1, fraction_bits) + nearbyint(ldexp(fabs(value), fraction_bits - exponent));
  return (uint16_t)(isnan(value) ? 0x7FFF : (int)fmin(bits, infinity) | (signbit(value) ? 0x8000 : 0));
}

typedef union {
  uint8_t u8;
  uint16_t half;
  int32_t i32;
  int64_t i64;
  float f32;
  double f64;
} Element;

static long double read_element(drawbar_type type, const char* data) {
  Element element = {0};
  memcpy(&element, data, (size_t)drawbar_type_bytes(type));
  switch (type) {
    case DRAWBAR_UINT8: return element.u8;
    case DRAWBAR_INT32: return element.i32;
    case DRAWBAR_INT64: return element.i64;
    case DRAWBAR_FP32: return element.f32;
    case DRAWBAR_FP64: return element.f64;
    default: return from_16_bits(element.half, type == DRAWBAR_BF16 ? 8 : 5);
  }
}

static void write_element(drawbar_type type, long double value, char* data) {
  Element element = {0};
  switch (type) {
    case DRAWBAR_UINT8: element.u8 = (uint8_t)(int64_t)value; break;
    case DRAWBAR_INT32: element.i32 = (int32_t)(int64_t)value; break;
    case DRAWBAR_INT64: element.i64 = (int64_t)value; break;
    case DRAWBAR_FP32: element.f32 = (float)value; break;
    case DRAWBAR_FP64: element.f64 = (double)value; break;
    default: element.half = to_16_bits((double)value, type == DRAWBAR_BF16 ? 8 : 5);
  }
  memcpy(data, &element, (size_t)drawbar_type_bytes(type));
}

static const char* data_from(const drawbar_group* group, int32_t member) {
  return group->peers[member].in.data + group->peers[member].in.begin + sizeof(Header);
}

static void reduce(const drawbar_group* group, const drawbar_collective* collective) {
  const drawbar_buffer out = collective->receive;
  const int64_t size = drawbar_type_bytes(out.type);
  for (int64_t at = 0; at < out.count * size; at += size) {
    long double result = read_element(out.type, data_from(group, 0) + at);
    for (int32_t member = 1; member < group->size; ++member) {
      const long double value = read_element(out.type, data_from(group, member) + at);
      if (collective->reduction == DRAWBAR_SUM) {
        result += value;
      } else if (isnan(value) || (collective->reduction == DRAWBAR_MAX ? value > result : value < result)) {
        result = value;
      }
    }
    write_element(out.type, result, (char*)out.data + at);
  }
}

/* Finishes the group's oldest collective if all its messages have been sent and received. */
static drawbar_status try_to_finish(Transport* self, drawbar_group* group, int* moved) {
  Job* job = group->oldest;
  const drawbar_buffer out = job->collective.receive;
  Header header;
  int64_t bytes = 0;
  for (int32_t member = 0; member < group->size; ++member) {
    const Peer* peer = &group->peers[member];
    if (peek_message(&peer->in, &header) == NULL || peer->out.begin < peer->out.end) {
      snprintf(self->message, sizeof(self->message), "rank %d has ended before %s", member, job->what);
      return peer->has_ended ? drawbar_fail(DRAWBAR_PEER_FAILURE, self->message) : drawbar_ok();
    }
    if (strcmp(header.what, job->what) != 0) {
      snprintf(self->message, sizeof(self->message), "rank %d is in %s, but rank %d is in %s", group->rank, job->what,
               member, header.what);
      return drawbar_fail(DRAWBAR_FAILURE, self->message);
    }
    bytes += header.bytes;
  }

  const int reduces = job->collective.kind == DRAWBAR_ALL_REDUCE || job->collective.kind == DRAWBAR_REDUCE_SCATTER;
  if (bytes != out.count * drawbar_type_bytes(out.type) * (reduces ? group->size : 1)) {
    return drawbar_fail(DRAWBAR_FAILURE, "what the ranks sent does not fit the receive buffer");
  }
  if (reduces) reduce(group, &job->collective);
  bytes = 0;
  for (int32_t member = 0; member < group->size; ++member) {
    const char* data = peek_message(&group->peers[member].in, &header);
    if (!reduces && header.bytes > 0) memcpy((char*)out.data + bytes, data, (size_t)header.bytes);
    bytes += header.bytes;
    group->peers[member].in.begin += sizeof(Header) + (size_t)header.bytes;
  }
  group->oldest = job->next;
  free(job);
  ++group->finished;
  *moved = 1;
  return drawbar_ok();
}

/* Makes progress in every group, so that waiting in one cannot block another. */
static drawbar_status advance(Transport* self, int* moved) {
  for (drawbar_group* group = self->groups; group != NULL; group = group->next) {
    for (int32_t member = 0; member < group->size; ++member) *moved |= pump(&group->peers[member]);
    const drawbar_status status = group->oldest != NULL ? try_to_finish(self, group, moved) : drawbar_ok();
    if (status.code != DRAWBAR_SUCCESS) return status;
  }
  return drawbar_ok();
}

/* Runs one iteration of a wait loop, and fails if the time since `began` exceeds the timeout. */
static drawbar_status bide(Transport* self, time_t began) {
  if (difftime(time(NULL), began) > self->timeout)
    return drawbar_fail(DRAWBAR_FAILURE, "timed out waiting for the other ranks");
  int moved = 0;
  const drawbar_status status = advance(self, &moved);
  if (!moved) usleep(50);
  return status;
}

/* Binds or connects to an abstract socket address, which leaves no file behind. */
static int use_address(int socket, const drawbar_group* group, int32_t member, int binds) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path + 1, sizeof(address.sun_path) - 1, "%s:%d", group->name, member);
  return binds ? bind(socket, (struct sockaddr*)&address, sizeof(address))
               : connect(socket, (struct sockaddr*)&address, sizeof(address));
}

static int is_same_user(int socket) {
  struct ucred peer;
  socklen_t size = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

/* Tries once to connect to each lower rank and to accept a higher one. Returns how many ranks are still missing. */
static int32_t meet_peers(drawbar_group* group, int listener) {
  int32_t caller = -1;
  const int answered = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
  if (answered >= 0 && is_same_user(answered) &&
      recv(answered, &caller, sizeof(caller), MSG_WAITALL) == sizeof(caller) && caller > group->rank &&
      caller < group->size) {
    group->peers[caller].socket = answered;
  } else if (answered >= 0) {
    close(answered);
  }
  int32_t missing = -1;
  for (int32_t member = 0; member < group->size; ++member) {
    if (member < group->rank && group->peers[member].socket < 0) {
      const int called = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
      const int is_through = use_address(called, group, member, 0) == 0 && is_same_user(called) &&
                             send(called, &group->rank, sizeof(group->rank), MSG_NOSIGNAL) > 0;
      if (is_through) group->peers[member].socket = called;
      if (!is_through) close(called);
    }
    missing += group->peers[member].socket < 0;
  }
  return missing;
}

static drawbar_status connect_group(Transport* self, const char* name, int32_t rank, int32_t size,
                                    drawbar_group** made) {
  drawbar_group* group = or_abort(calloc(1, sizeof(drawbar_group)));
  *group = (drawbar_group){
      .rank = rank, .size = size, .peers = or_abort(calloc((size_t)size, sizeof(Peer))), .next = self->groups};
  for (int32_t member = 0; member < size; ++member) group->peers[member].socket = -1;
  *made = self->groups = group;
  const int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  const int is_listening = snprintf(group->name, sizeof(group->name), "%s", name) < (int)sizeof(group->name) &&
                           use_address(listener, group, rank, 1) == 0 && listen(listener, size) == 0;
  drawbar_status status =
      is_listening ? drawbar_ok() : drawbar_fail(DRAWBAR_FAILURE, "cannot listen for the other ranks");
  const time_t began = time(NULL);
  while (status.code == DRAWBAR_SUCCESS && meet_peers(group, listener) > 0) {
    /* A rank that has exited may have connected first, so the others still get two seconds to arrive. */
    const int is_hopeless = self->departed_rank() >= 0 && difftime(time(NULL), began) > 2;
    status = is_hopeless ? drawbar_fail(DRAWBAR_PEER_FAILURE, "a rank has exited without joining") : bide(self, began);
  }
  close(listener);
  return status;
}

static drawbar_status join(void* instance, const drawbar_world* world, drawbar_group** group) {
  Transport* self = instance;
  if (world->local_size != world->size) return drawbar_fail(DRAWBAR_BAD_INPUT, "all ranks must be on one host");
  self->departed_rank = world->departed_rank;
  return connect_group(self, world->id, world->rank, world->size, group);
}

static drawbar_status split(void* instance, drawbar_group* parent, const int32_t* members, int32_t count,
                            drawbar_group** group) {
  int32_t rank = 0;
  while (rank + 1 < count && members[rank] != parent->rank) ++rank;
  char name[128];
  snprintf(name, sizeof(name), "%s/%d.%d", parent->name, parent->splits++, members[0]);
  return connect_group(instance, name, rank, count, group);
}

/* Returns the data that this rank sends to `member`. `before` counts the elements sent to earlier members. */
static drawbar_buffer message_for(const drawbar_group* group, const drawbar_collective* collective, int32_t member,
                                  int64_t before) {
  switch (collective->kind) {
    case DRAWBAR_ALL_REDUCE: return collective->receive;
    case DRAWBAR_ALL_GATHER: return collective->send;
    case DRAWBAR_REDUCE_SCATTER: return drawbar_subrange(collective->send, before, collective->receive.count);
    case DRAWBAR_ALL_TO_ALL: return drawbar_subrange(collective->send, before, collective->send_counts[member]);
    default:
      return drawbar_subrange(collective->receive, 0, group->rank == collective->root ? collective->receive.count : 0);
  }
}

static drawbar_status start(void* instance, drawbar_group* group, const drawbar_collective* collective,
                            drawbar_ticket* ticket) {
  Job* job = or_abort(calloc(1, sizeof(Job)));
  job->collective = *collective;
  snprintf(job->what, sizeof(job->what), "\"%.80s\" (kind %d, %lld elements of type %x)", collective->tag,
           collective->kind, collective->kind == DRAWBAR_ALL_TO_ALL ? 0 : (long long)collective->receive.count,
           collective->receive.type);
  *(group->oldest == NULL ? &group->oldest : &group->newest->next) = job;
  group->newest = job;
  *ticket = group->started++;

  int64_t before = 0;
  for (int32_t member = 0; member < group->size; ++member) {
    const drawbar_buffer message = message_for(group, collective, member, before);
    Header header = {.bytes = message.count * drawbar_type_bytes(message.type)};
    memcpy(header.what, job->what, sizeof(header.what));
    Queue* queue = member == group->rank ? &group->peers[member].in : &group->peers[member].out;
    append(queue, &header, sizeof(header));
    append(queue, message.data, (size_t)header.bytes);
    before += message.count;
  }
  int moved = 0;
  return advance(instance, &moved);
}

static drawbar_status test_ticket(void* instance, drawbar_group* group, drawbar_ticket ticket, int32_t* done) {
  int moved = 0;
  const drawbar_status status = advance(instance, &moved);
  *done = ticket < group->finished;
  return status;
}

static drawbar_status wait_for_ticket(void* instance, drawbar_group* group, drawbar_ticket ticket) {
  const time_t began = time(NULL);
  drawbar_status status = drawbar_ok();
  while (status.code == DRAWBAR_SUCCESS && ticket >= group->finished) status = bide(instance, began);
  return status;
}

static drawbar_status create(const drawbar_setup* setup, void** instance) {
  Transport* self = or_abort(calloc(1, sizeof(Transport)));
  self->timeout = setup->options[TIMEOUT_S]->number;
  *instance = self;
  return drawbar_ok();
}

static void destroy(void* instance) {
  Transport* self = instance;
  while (self->groups != NULL) {
    drawbar_group* group = self->groups;
    self->groups = group->next;
    for (int32_t member = 0; member < group->size; ++member) {
      if (group->peers[member].socket >= 0) close(group->peers[member].socket);
      free(group->peers[member].in.data);
      free(group->peers[member].out.data);
    }
    while (group->oldest != NULL) {
      Job* job = group->oldest;
      group->oldest = job->next;
      free(job);
    }
    free(group->peers);
    free(group);
  }
  free(self);
}

static const drawbar_communication functions = {
    .struct_size = sizeof(drawbar_communication),
    .join = join,
    .split = split,
    .start = start,
    .test = test_ticket,
    .wait = wait_for_ticket,
};

static const drawbar_plugin plugin = {
    DRAWBAR_PLUGIN_HEADER,
    .kind = "communication",
    .name = "example",
    .version = "0.1.0",
    .summary = "collectives over Unix sockets, on one host",
    .options = options,
    .create = create,
    .destroy = destroy,
    .functions = &functions,
};

const drawbar_plugin* drawbar_plugin_entry(void) { return &plugin; }
