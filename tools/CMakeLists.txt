# The tokenizer and the trainer are clients like any other: of the library they see only the installed headers.
drawbar_add_objects(drawbar_text -O2 text)
target_include_directories(drawbar_text SYSTEM PRIVATE "${PCRE2_FOLDER}")
target_link_libraries(drawbar_text PRIVATE "${PCRE2_LIBRARY}")
drawbar_add_objects(drawbar_trainer -O1 train)

drawbar_add_objects(drawbar_launcher -O1 launcher)
drawbar_add_objects(drawbar_commands -O1 cli conformance)
target_link_libraries(drawbar_commands PRIVATE CLI11::CLI11)
foreach(objects drawbar_text drawbar_trainer drawbar_launcher drawbar_commands)
  target_include_directories(${objects} PUBLIC .)
  target_link_libraries(${objects} PUBLIC Drawbar::drawbar Boost::headers nlohmann_json::nlohmann_json)
endforeach()
foreach(objects drawbar_launcher drawbar_commands)
  target_link_libraries(${objects} PRIVATE drawbar_private_headers)
endforeach()
target_link_libraries(drawbar_launcher PUBLIC rt)

# What the tests share with the command.
add_library(drawbar_tools STATIC)
target_link_libraries(drawbar_tools PUBLIC drawbar_text drawbar_trainer drawbar_launcher)

add_executable(drawbar_cli)
set_target_properties(drawbar_cli PROPERTIES OUTPUT_NAME drawbar)
target_link_libraries(drawbar_cli PRIVATE drawbar_commands drawbar_tools)
add_dependencies(drawbar_cli drawbar_demo_text)

# The command with every plugin, and with only those that `train` uses when it has no config.
add_custom_target(drawbar_programs)
add_dependencies(drawbar_programs drawbar_cli drawbar_plugins)
add_custom_target(drawbar_demo)
add_dependencies(drawbar_demo drawbar_cli drawbar_demo_plugins)

# What `drawbar train` learns from when it is given no data.
file(GLOB demo_docs CONFIGURE_DEPENDS ../README.md ../docs/*.md)
file(GLOB_RECURSE demo_sources CONFIGURE_DEPENDS ../core/*.[ch]pp ../include/*.hpp ../lib/*.[ch]pp ../plugins/*.[ch]pp)
set(demo_text "${PROJECT_BINARY_DIR}/share/drawbar/demo.txt")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/share/drawbar")
add_custom_command(OUTPUT "${demo_text}"
  COMMAND "${CMAKE_COMMAND}" -E cat ${demo_docs} ${demo_sources} > "${demo_text}"
  DEPENDS ${demo_docs} ${demo_sources} VERBATIM)
add_custom_target(drawbar_demo_text DEPENDS "${demo_text}")

if(NOT DRAWBAR_TESTS)
  return()
endif()

# Programs that are built only on request.
function(add_user_program name source level)
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  target_link_libraries(${name} PRIVATE Drawbar::drawbar CLI11::CLI11)
  drawbar_optimize(${name} ${level})
  add_dependencies(${name} drawbar_programs)
endfunction()
add_user_program(text_classifier examples/text_classifier.cpp -O0)

add_custom_target(benchmarks)
foreach(name layers optimizer stock_gpt all_reduce)
  if(name STREQUAL all_reduce AND NOT MPI_C_FOUND)
    continue()
  endif()
  add_user_program(bench_${name} bench/${name}.cpp -O1)
  target_include_directories(bench_${name} PRIVATE .)
  add_dependencies(benchmarks bench_${name})
endforeach()
if(MPI_C_FOUND)
  target_link_libraries(bench_all_reduce PRIVATE MPI::MPI_C)
  target_compile_definitions(bench_all_reduce PRIVATE MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX)
endif()
