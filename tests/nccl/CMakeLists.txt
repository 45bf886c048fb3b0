add_library(nccl_test_rig OBJECT EXCLUDE_FROM_ALL ranks.cpp transport.cpp)
target_include_directories(nccl_test_rig PUBLIC "${PROJECT_SOURCE_DIR}/sdk/include")
target_link_libraries(nccl_test_rig PUBLIC doctest::doctest ${CMAKE_DL_LIBS})
target_compile_options(nccl_test_rig PUBLIC -O0)
set_target_properties(nccl_test_rig PROPERTIES UNITY_BUILD ${DRAWBAR_UNITY})
target_compile_definitions(nccl_test_rig
  PUBLIC DOCTEST_CONFIG_SUPER_FAST_ASSERTS DOCTEST_CONFIG_DOUBLE_STRINGIFY
  PRIVATE PLUGIN_FILE="$<TARGET_FILE:communication_nccl>")

# A library that the program itself links comes before the plugin's own, as a preloaded one does.
add_executable(nccl_tests EXCLUDE_FROM_ALL collectives.cpp failures.cpp)
target_link_libraries(nccl_tests PRIVATE nccl_test_rig simulated_cuda)
set_target_properties(nccl_tests PROPERTIES UNITY_BUILD ${DRAWBAR_UNITY})

add_executable(nccl_probe_tests EXCLUDE_FROM_ALL probe.cpp)
target_link_libraries(nccl_probe_tests PRIVATE nccl_test_rig CUDA::cudart)

add_dependencies(nccl_tests communication_nccl)
add_dependencies(nccl_probe_tests communication_nccl)
add_dependencies(tests nccl_tests nccl_probe_tests)

add_doctest(nccl/device nccl_tests)
add_doctest(nccl/probe nccl_probe_tests)
add_test(NAME nccl/conformance COMMAND drawbar_cli conform nccl)
set_tests_properties(nccl/conformance PROPERTIES TIMEOUT 900
  ENVIRONMENT "LD_PRELOAD=$<TARGET_FILE:simulated_cuda>;SIMULATED_GPUS=4"
  PASS_REGULAR_EXPRESSION "pass  departure.* 0 failed, [01] skipped")  # `gpu` needs a device in LibTorch too
