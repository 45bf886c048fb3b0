/* Random bits for an optimizer, and stochastic rounding. The bits depend only on a seed, the step, the parameter and
 * the element, so they are the same for any sharding and world size. Since ABI 1.1. */
#ifndef DRAWBAR_ABI_RANDOM_H
#define DRAWBAR_ABI_RANDOM_H

#include <string.h>

#include "base.h"

#ifdef __CUDACC__
#define DRAWBAR_INLINE static inline __host__ __device__
#else
#define DRAWBAR_INLINE static inline
#endif

/* Returns 32 random bits for the element at `index` of the parameter, which is a tile's offset plus the index within
 * the tile. Loops that call it can be vectorized. */
DRAWBAR_INLINE uint32_t drawbar_random_bits(uint32_t key, uint32_t index) {
  /* The mixing is MurmurHash3's last stage. */
  uint32_t bits = key ^ (index * 0x9E3779B9U);
  bits = (bits ^ (bits >> 16U)) * 0x85EBCA6BU;
  bits = (bits ^ (bits >> 13U)) * 0xC2B2AE35U;
  return bits ^ (bits >> 16U);
}

/* Returns the key for drawbar_random_bits. Compute it once for each tile or slice. Give each use of random bits its own
 * seed; the host's stochastic rounding uses seed 0. */
static inline uint32_t drawbar_random_key(uint32_t seed, int64_t step, const drawbar_parameter* parameter) {
  uint32_t key = drawbar_random_bits(drawbar_random_bits(1, seed), (uint32_t)step);
  for (const char* letter = parameter->name; *letter != '\0'; ++letter)
    key = drawbar_random_bits(key, (unsigned char)*letter);
  return key;
}

/* Rounds `value` up or down to bf16, as the low 16 random bits decide, so that the expected result is `value`. */
DRAWBAR_INLINE uint16_t drawbar_round_stochastically(float value, uint32_t random_bits) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof(bits));
  /* A NaN must not carry over into the sign. */
  const uint32_t nudge = (bits & 0x7FFFFFFFU) > 0x7F800000U ? 0 : random_bits & 0xFFFFU;
  return (uint16_t)((bits + nudge) >> 16U);
}

#endif
