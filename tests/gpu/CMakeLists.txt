# These run twice: on the machine's GPUs, where they are skipped if there are none, and on the simulated GPU.
add_executable(gpu_tests EXCLUDE_FROM_ALL commands.cpp engine.cpp grid.cpp)
target_link_libraries(gpu_tests PRIVATE test_support)
target_include_directories(gpu_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
add_dependencies(gpu_tests drawbar_programs optimizer_example layer_example text_classifier)
add_dependencies(tests gpu_tests)

add_doctest(gpu/anywhere gpu_tests --test-suite=anywhere)
set(ptx "${CMAKE_CURRENT_BINARY_DIR}/fused_adam.ptx")
add_test(NAME gpu/ptx WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  COMMAND "${CMAKE_CUDA_COMPILER}" -ccbin "${CMAKE_CXX_COMPILER}" -std=c++20 -arch=sm_90 --expt-relaxed-constexpr -ptx
          -Isdk -Isdk/include -Iplugins plugins/optimizer/fused_adam/kernels.cu -o "${ptx}")
set_tests_properties(gpu/ptx PROPERTIES FIXTURES_SETUP ptx)
foreach(access ld st)
  add_test(NAME gpu/128_bit_${access} COMMAND grep -qE "${access}[.]global[.a-z]*[.]v4[.][buf]32" "${ptx}")
  set_tests_properties(gpu/128_bit_${access} PROPERTIES FIXTURES_REQUIRED ptx)
endforeach()
foreach(suite commands engine kernels nccl)
  add_test(NAME gpu/${suite} COMMAND gpu_tests --test-suite=${suite})
  set_tests_properties(gpu/${suite} PROPERTIES TIMEOUT 400 SKIP_REGULAR_EXPRESSION "test cases: +0 ")
  if(TARGET simulated_libtorch)
    add_doctest(simulated_gpu/${suite} gpu_tests --test-suite=${suite})
    set_tests_properties(simulated_gpu/${suite} PROPERTIES TIMEOUT 400
      ENVIRONMENT "LD_PRELOAD=$<TARGET_FILE:simulated_cuda> $<TARGET_FILE:simulated_libtorch>")
  endif()
endforeach()

add_custom_target(gpu_check_programs DEPENDS gpu_tests)
if(DRAWBAR_PYTHON)
  add_dependencies(gpu_check_programs drawbar_python)
endif()
