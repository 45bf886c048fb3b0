# CUDA is optional. DRAWBAR_HAS_CUDA says whether the kernels are built, and the target drawbar_nccl exists if NCCL does.
set(DRAWBAR_CUDA ON CACHE STRING "ON builds the CUDA code if nvcc is found, REQUIRED insists on it, and OFF leaves it out")
set(DRAWBAR_HAS_CUDA OFF)
if(NOT DRAWBAR_CUDA)
  return()
endif()

set(severity STATUS)
if(DRAWBAR_CUDA STREQUAL REQUIRED)
  set(severity FATAL_ERROR)
endif()

find_package(CUDAToolkit 12.8 QUIET)
if(CUDAToolkit_FOUND AND NOT DEFINED CACHE{DRAWBAR_NVCC_REFUSES})
  execute_process(COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" -ccbin "${CMAKE_CXX_COMPILER}" -x cu -E /dev/null
    RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
  set(DRAWBAR_NVCC_REFUSES "${status}" CACHE INTERNAL "")
endif()
if(NOT CUDAToolkit_FOUND OR DRAWBAR_NVCC_REFUSES)
  message(${severity} "The CUDA code is not built: it needs an nvcc 12.8 that takes this C++ compiler")
  return()
endif()

# The driver is only known to run what torch's own major version of CUDA makes, and a process can hold only one runtime.
if(python_torch_cuda AND NOT python_torch_cuda EQUAL CUDAToolkit_VERSION_MAJOR)
  message(${severity} "The CUDA code is not built: torch is for CUDA ${python_torch_cuda}, but nvcc is ${CUDAToolkit_VERSION}")
  return()
endif()

set(DRAWBAR_CUDA_ARCHITECTURES 80-real 75-real 90-real 100 CACHE STRING "As CMAKE_CUDA_ARCHITECTURES, which LibTorch overwrites")
set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
enable_language(CUDA)
# CMake before 3.25.2, as in Debian 12, does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(DRAWBAR_HAS_CUDA ON)

# find_package(Torch) does this for any other build.
if(SKBUILD)
  add_library(c10_cuda SHARED IMPORTED)
  set_target_properties(c10_cuda PROPERTIES
    IMPORTED_LOCATION "${python_torch_libraries}/libc10_cuda.so" INTERFACE_INCLUDE_DIRECTORIES "${CUDAToolkit_INCLUDE_DIRS}")
endif()

find_path(NCCL_INCLUDE_FOLDER nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS "${CUDAToolkit_LIBRARY_DIR}" "${CUDAToolkit_BIN_DIR}/../lib64")
if(NCCL_INCLUDE_FOLDER AND NCCL_LIBRARY)
  add_library(drawbar_nccl INTERFACE)
  target_include_directories(drawbar_nccl SYSTEM INTERFACE "${NCCL_INCLUDE_FOLDER}")
  target_link_libraries(drawbar_nccl INTERFACE "${NCCL_LIBRARY}" CUDA::cudart)
else()
  message(${severity} "The plugin nccl is not built: add NCCL's folder to CMAKE_PREFIX_PATH")
endif()

# Adds kernels to a target, for the architectures that follow `source` or else the default ones. The CUDA runtime is
# linked statically, so the target still loads on a machine without CUDA.
function(drawbar_add_kernels target source)
  set(architectures ${DRAWBAR_CUDA_ARCHITECTURES})
  if(ARGN)
    set(architectures ${ARGN})
  elseif(NOT TARGET c10_cuda)
    # With a LibTorch for CPUs no kernel can run, so one architecture is enough. The target `tests` compiles the others.
    list(GET architectures 0 architectures)
  endif()
  target_sources(${target} PRIVATE "${source}")
  set_target_properties(${target} PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES "${architectures}" CUDA_RUNTIME_LIBRARY Static)
  # Without contraction a formula gives the CPU's bits. A spill or a stack frame is an error.
  set_property(SOURCE "${source}" PROPERTY COMPILE_OPTIONS
    --expt-relaxed-constexpr --fmad=false -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
endfunction()
