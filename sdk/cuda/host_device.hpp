// Defines the marks of code that is compiled for both the CPU and the GPU.
#pragma once

#ifdef __CUDACC__
#define DRAWBAR_HOST_DEVICE __host__ __device__
#else
#define DRAWBAR_HOST_DEVICE
#endif

// Before a loop over an array that must stay in a GPU's registers.
#ifdef __CUDA_ARCH__
#define DRAWBAR_UNROLL _Pragma("unroll")
#else
#define DRAWBAR_UNROLL
#endif
