// What the stand-in offers beside the calls of the CUDA runtime and NCCL.
//
// Its device memory crashes a host that touches it. Its streams do nothing until the host waits for or polls them, or
// an event that depends on them. STAND_IN_GPUS is the number of its devices (4).
#pragma once

// The address at which the host can reach this device memory. Any other pointer is returned as it is.
extern "C" void* stand_in_host_view(const void* device_pointer);

// How often this process has allocated device or pinned memory.
extern "C" long stand_in_allocations();

// As when a link breaks: this process's NCCL kernels hang, and its communicators have an asynchronous error.
extern "C" void stand_in_break_links();
