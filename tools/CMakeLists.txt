file(GLOB train_sources CONFIGURE_DEPENDS text/*.cpp train/*.cpp)
add_library(drawbar_train STATIC ${train_sources})
target_include_directories(drawbar_train PUBLIC .)
target_link_libraries(drawbar_train PUBLIC drawbar_internal PRIVATE "${PCRE2_LIBRARY}")
target_include_directories(drawbar_train SYSTEM PRIVATE "${PCRE2_FOLDER}")

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp conformance/*.cpp)
add_executable(drawbar_cli ${cli_sources})
set_target_properties(drawbar_cli PROPERTIES OUTPUT_NAME drawbar)
target_link_libraries(drawbar_cli PRIVATE drawbar_train drawbar_simd CLI11::CLI11)
# These do no heavy work, and compile in half the time like this.
target_compile_options(drawbar_cli PRIVATE -O1)
add_dependencies(drawbar_cli drawbar_plugins drawbar_demo_text)

# What `drawbar train` learns from when it is given no data.
file(GLOB demo_docs CONFIGURE_DEPENDS ../README.md ../docs/*.md)
file(GLOB_RECURSE demo_sources CONFIGURE_DEPENDS ../core/*.[ch]pp ../plugins/*.[ch]pp)
set(demo_text "${PROJECT_BINARY_DIR}/share/drawbar/demo.txt")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/share/drawbar")
add_custom_command(OUTPUT "${demo_text}"
  COMMAND "${CMAKE_COMMAND}" -E cat ${demo_docs} ${demo_sources} > "${demo_text}"
  DEPENDS ${demo_docs} ${demo_sources} VERBATIM)
add_custom_target(drawbar_demo_text DEPENDS "${demo_text}")

if(NOT DRAWBAR_TESTS)
  return()
endif()

# Programs against the public library alone. The target `tests` builds them.
function(add_user_program name source)
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE Drawbar::drawbar CLI11::CLI11)
  target_compile_options(${name} PRIVATE -O1)
  add_dependencies(${name} drawbar_cli)
endfunction()
add_user_program(text_classifier examples/text_classifier.cpp)

add_custom_target(benchmarks)
foreach(name layers optimizer stock_gpt all_reduce)
  if(name STREQUAL all_reduce AND NOT MPI_C_FOUND)
    continue()
  endif()
  add_user_program(bench_${name} bench/${name}.cpp)
  target_include_directories(bench_${name} PRIVATE .)
  add_dependencies(benchmarks bench_${name})
endforeach()
if(MPI_C_FOUND)
  target_link_libraries(bench_all_reduce PRIVATE drawbar_internal MPI::MPI_C)
  target_compile_definitions(bench_all_reduce PRIVATE MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX)
endif()
