find_package(doctest 2.4 CONFIG QUIET)
if(NOT doctest_FOUND)
  message(STATUS "doctest was not found, so there is no target `tests`")
  return()
endif()

file(GLOB suites CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" */*_test.cpp)
drawbar_add_objects(test_support -O0 support)
set_target_properties(test_support PROPERTIES EXCLUDE_FROM_ALL ON)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC drawbar_tools drawbar_private_headers hwy::hwy doctest::doctest)
# The work is done in the libraries, so optimizing the tests would only slow the build.
target_compile_options(test_support PUBLIC -O0)
target_compile_definitions(test_support PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS DOCTEST_CONFIG_DOUBLE_STRINGIFY)

add_executable(drawbar_tests EXCLUDE_FROM_ALL ${suites} sdk/abi_layout.c fuzz/targets.cpp fuzz/entry.cpp
  ../plugins/layer/fused/host_matmul.cpp)
target_link_libraries(drawbar_tests PRIVATE test_support)
set_source_files_properties(support/scratch.cpp PROPERTIES COMPILE_DEFINITIONS SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
set_source_files_properties(support/main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_target_properties(drawbar_tests PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF UNITY_BUILD ${DRAWBAR_UNITY} UNITY_BUILD_MODE GROUP)
# Each file has a namespace of its own, so any can be compiled together. These groups need about the same headers.
foreach(suite IN LISTS suites)
  if(suite MATCHES "^(engine|torch)/")
    set(group ${CMAKE_MATCH_1})
  elseif(suite MATCHES "^(api|checkpoint|data|plugins|report|sdk|train)/")
    set(group tensors)
  else()
    set(group commands)
  endif()
  set_source_files_properties(${suite} PROPERTIES UNITY_GROUP ${group})
endforeach()

add_executable(user_program EXCLUDE_FROM_ALL programs/user_program.cpp)
add_executable(frozen_program EXCLUDE_FROM_ALL frozen/program.cpp)
foreach(program user_program frozen_program)
  target_link_libraries(${program} PRIVATE Drawbar::drawbar)
  target_compile_options(${program} PRIVATE -O0)
endforeach()

add_library(other_libtorch MODULE EXCLUDE_FROM_ALL programs/other_libtorch.c)
set_target_properties(other_libtorch PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/broken")

add_custom_target(tests DEPENDS drawbar_tests drawbar_programs user_program frozen_program other_libtorch text_classifier)

# Plugins that are not shipped go to build/<folder>.
function(add_test_plugin folder kind name source)
  drawbar_add_plugin(${kind} ${name} ${source})
  set_target_properties(${kind}_${name} PROPERTIES EXCLUDE_FROM_ALL ON LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/${folder}")
  target_include_directories(${kind}_${name} PRIVATE ../sdk)
  add_dependencies(tests ${kind}_${name})
  # The examples represent plugins that users built against ABI 1.0. cli/kit_test.cpp builds them with today's headers.
  if(folder STREQUAL examples)
    target_include_directories(${kind}_${name} BEFORE PRIVATE frozen/sdk-1.0)
  endif()
endfunction()
foreach(kind optimizer scheduler precision sharding communication layer curriculum)
  add_test_plugin(examples ${kind} example ../sdk/examples/${kind}.c)
  add_test_plugin(broken ${kind} broken broken/${kind}.c)
endforeach()
add_dependencies(benchmarks optimizer_example)
add_test_plugin(examples optimizer ademamix ../sdk/examples/ademamix.cpp)
add_test_plugin(examples optimizer lazy programs/lazy_optimizer.c)
# This one represents the optimizers that users built against ABI 1.1.
add_test_plugin(broken optimizer extended broken/extended.c)
target_include_directories(optimizer_extended BEFORE PRIVATE frozen/sdk-1.1)
add_test_plugin(broken optimizer scratchy broken/scratchy.cpp)
# This broken plugin is separate, since its fault lies in how it is linked.
add_test_plugin(broken scheduler leaky broken/leaky.c)
set_target_properties(scheduler_leaky PROPERTIES LINK_OPTIONS "" C_VISIBILITY_PRESET default)

# An entry that runs no test case fails.
function(add_doctest name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endfunction()

foreach(suite IN LISTS suites)
  string(REPLACE "_test.cpp" "" name "${suite}")
  add_doctest(${name} drawbar_tests "--source-file=*/${suite}")
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "OMP_NUM_THREADS=1;CUDA_VISIBLE_DEVICES=")
endforeach()
# ctest runs a test on each core, and OpenMP's spinning threads then double the time. So only these check the threads.
set_tests_properties(cli/launch conformance/sound train/parity PROPERTIES ENVIRONMENT CUDA_VISIBLE_DEVICES=)

# The parity checks again, with the other transport.
if(MPI_C_FOUND)
  foreach(name checkpoint/checkpoint engine/replicas engine/sparse engine/step engine/unit
               torch/embedding_bag torch/moe train/moe train/parity)
    add_doctest(mpi/${name} drawbar_tests "--source-file=*/${name}_test.cpp")
    set_tests_properties(mpi/${name} PROPERTIES ENVIRONMENT "TEST_TRANSPORT=mpi;OMP_NUM_THREADS=1;CUDA_VISIBLE_DEVICES=")
  endforeach()
endif()

# Every rank runs the tests in python/ranks or python/mesh, all in one process, since importing their packages takes longer
# than most of them. The others start their own processes.
if(DRAWBAR_PYTHON)
  add_dependencies(tests drawbar_python)
  file(GLOB files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" python/*_test.py)
  foreach(file python/ranks python/mesh ${files})
    string(REPLACE "_test.py" "" name "${file}")
    set(launcher "")
    if(name STREQUAL python/ranks)
      set(launcher $<TARGET_FILE:drawbar_cli> launch --ranks 3 --)
    elseif(name STREQUAL python/mesh)
      set(launcher $<TARGET_FILE:drawbar_cli> launch --ranks 4 --)
    endif()
    add_test(NAME ${name} COMMAND ${launcher} "${DRAWBAR_PYTHON}" -m pytest "${CMAKE_CURRENT_SOURCE_DIR}/${file}")
    set_tests_properties(${name} PROPERTIES TIMEOUT 900 COST 50
      ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;OMP_NUM_THREADS=1;CUDA_VISIBLE_DEVICES=")
  endforeach()
  set_tests_properties(python/ranks PROPERTIES TIMEOUT 1500 COST 1000)
endif()

# The longest tests start first.
set_tests_properties(conformance/broken conformance/sound train/optimizers release/install PROPERTIES COST 100)

# A register spill is an error, and it may show for one architecture only.
set(other_architectures ${DRAWBAR_CUDA_ARCHITECTURES})
list(POP_FRONT other_architectures)
if(DRAWBAR_HAS_CUDA AND NOT TARGET c10_cuda AND other_architectures)
  add_library(kernels_for_other_gpus OBJECT EXCLUDE_FROM_ALL)
  target_include_directories(kernels_for_other_gpus PRIVATE ../plugins ../sdk ../sdk/include)
  file(GLOB kernels CONFIGURE_DEPENDS ../plugins/*/*/kernels.cu)
  foreach(source IN LISTS kernels)
    drawbar_add_kernels(kernels_for_other_gpus "${source}" ${other_architectures})
  endforeach()
  add_dependencies(tests kernels_for_other_gpus)
endif()

if(TARGET drawbar_nccl)
  add_subdirectory(simulated_gpu/runtime)
  add_subdirectory(nccl)
  if(NOT TARGET c10_cuda)
    add_subdirectory(simulated_gpu/kernels)
    add_subdirectory(simulated_gpu/libtorch)
    if(DRAWBAR_PYTHON)
      add_subdirectory(simulated_gpu/python)
    endif()
  endif()
  add_subdirectory(gpu)
endif()
