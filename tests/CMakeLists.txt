find_package(doctest 2.4 CONFIG QUIET)
if(NOT doctest_FOUND)
  message(STATUS "doctest was not found, so there is no target `tests`")
  return()
endif()

file(GLOB suites CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" */*_test.cpp)
file(GLOB support CONFIGURE_DEPENDS support/*.cpp)
add_executable(drawbar_tests EXCLUDE_FROM_ALL ${suites} ${support} sdk/abi_layout.c)
target_include_directories(drawbar_tests PRIVATE .)
target_link_libraries(drawbar_tests PRIVATE drawbar_train drawbar_simd hwy::hwy doctest::doctest)
# The work is done in the libraries, so optimizing the tests would only slow the build.
target_compile_options(drawbar_tests PRIVATE -O0)
target_compile_definitions(drawbar_tests PRIVATE DOCTEST_CONFIG_SUPER_FAST_ASSERTS DOCTEST_CONFIG_DOUBLE_STRINGIFY)
set_target_properties(drawbar_tests PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF)

add_executable(user_program EXCLUDE_FROM_ALL programs/user_program.cpp)
target_link_libraries(user_program PRIVATE Drawbar::drawbar)
target_compile_options(user_program PRIVATE -O0)

add_custom_target(tests DEPENDS drawbar_tests drawbar_cli user_program)

foreach(suite IN LISTS suites)
  string(REPLACE "_test.cpp" "" name "${suite}")
  add_test(NAME ${name} COMMAND drawbar_tests "--source-file=*/${suite}")
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 FAIL_REGULAR_EXPRESSION "test cases: +0 ")
endforeach()
