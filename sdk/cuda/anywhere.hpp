#pragma once

// Marks a function that is compiled for the CPU and for the GPU.
#ifdef __CUDACC__
#define DRAWBAR_ANYWHERE __host__ __device__
#else
#define DRAWBAR_ANYWHERE
#endif
