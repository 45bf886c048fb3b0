// Defines the mark of a function that is compiled for both the CPU and the GPU.
#pragma once

#ifdef __CUDACC__
#define DRAWBAR_HOST_DEVICE __host__ __device__
#else
#define DRAWBAR_HOST_DEVICE
#endif
