/* Preloaded, it makes LibTorch seem to be version 2.3. */
#include <stdint.h>

/* NOLINTNEXTLINE(misc-use-internal-linkage) */
uint64_t aoti_torch_abi_version(void) { return (UINT64_C(2) << 56U) | (UINT64_C(3) << 48U); }
