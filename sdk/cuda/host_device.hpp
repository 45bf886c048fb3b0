// Macros for code that is compiled for both the CPU and the GPU.
#pragma once

#ifdef __CUDACC__
#define DRAWBAR_HOST_DEVICE __host__ __device__
#else
#define DRAWBAR_HOST_DEVICE
#endif

// Put this before a loop over an array that must stay in the GPU's registers.
#ifdef __CUDA_ARCH__
#define DRAWBAR_UNROLL _Pragma("unroll")
#else
#define DRAWBAR_UNROLL
#endif
