# A CUDA LibTorch would look for this machine's GPUs, and add its own flags for nvcc.
set(TORCH_CUDA_ARCH_LIST 8.0)
set(own_cuda_flags "${CMAKE_CUDA_FLAGS}")
if(NOT SKBUILD)
  find_package(Torch REQUIRED)
endif()
set(CMAKE_CUDA_FLAGS "${own_cuda_flags}")
if(Torch_VERSION VERSION_LESS 2.10 OR Torch_VERSION VERSION_GREATER_EQUAL 2.17)
  message(FATAL_ERROR "Drawbar needs LibTorch 2.10 to 2.16, but found ${Torch_VERSION} in ${Torch_DIR}. "
                      "Point CMAKE_PREFIX_PATH at another, or use tools/dev.")
endif()

find_package(Boost 1.81 CONFIG REQUIRED)
find_package(CLI11 2.4 CONFIG REQUIRED)
find_package(hwy 1.2 CONFIG REQUIRED)
find_package(nlohmann_json 3.11 CONFIG REQUIRED)
find_package(dnnl 3 CONFIG)
find_package(MPI COMPONENTS C)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_path(XXHASH_FOLDER xxhash.h REQUIRED)
find_path(PCRE2_FOLDER pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)

# LibTorch, with its headers treated as a system's.
add_library(drawbar_torch INTERFACE)
target_include_directories(drawbar_torch SYSTEM INTERFACE ${TORCH_INCLUDE_DIRS})
target_link_libraries(drawbar_torch INTERFACE torch)
# A torch wheel exports its own copy of std::filesystem, whose remove_all crashes. So the real one must load first.
set(standard_library_first "LINKER:--push-state,--no-as-needed,-lstdc++,--pop-state")
target_link_options(drawbar_torch INTERFACE "${standard_library_first}")

# In a conda environment these lie in the compiler's own library folder, which CMake takes for a system one.
get_target_property(torch_location torch LOCATION)
get_target_property(highway_location hwy::hwy LOCATION)
set(dependency_folders "")
foreach(location "${torch_location}" "${highway_location}" "${PCRE2_LIBRARY}")
  cmake_path(GET location PARENT_PATH folder)
  if(NOT folder MATCHES "^(/usr)?/lib" AND NOT folder IN_LIST dependency_folders)
    list(APPEND dependency_folders "${folder}")
    target_link_options(drawbar_torch INTERFACE "LINKER:-rpath-link,${folder}")
  endif()
endforeach()
list(APPEND CMAKE_BUILD_RPATH ${dependency_folders})
if(NOT PROJECT_IS_TOP_LEVEL)
  list(TRANSFORM dependency_folders PREPEND "LINKER:-rpath," OUTPUT_VARIABLE search_paths)
  target_link_options(drawbar_torch INTERFACE ${search_paths})
endif()

# A wheel mostly lies beside torch, and holds the other libraries itself. It also looks where the LibTorch of its build
# is, since conda keeps that elsewhere, and a venv may use its base's torch.
if(SKBUILD)
  file(REAL_PATH "${torch_location}" real_torch)
  cmake_path(GET real_torch PARENT_PATH torch_folder)
  set(dependency_folders "$ORIGIN/../../torch/lib" "${torch_folder}")
else()
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
endif()
# An installed tree looks in its own lib first, so it also works when unpacked into another environment.
set(CMAKE_INSTALL_RPATH "$ORIGIN/../lib" ${dependency_folders})
