# drawbar_add_plugin(KIND NAME SOURCE...) builds the target KIND_NAME into KIND_NAME.so.
function(drawbar_add_plugin kind name)
  set(target ${kind}_${name})
  set(exports "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/plugin.map")
  add_library(${target} MODULE ${ARGN})
  target_include_directories(${target} PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../include")
  # These flags change no result, and let loops with a square root or a branch be vectorized.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:C,CXX>:-fno-math-errno -fno-trapping-math>)
  target_link_libraries(${target} PRIVATE m)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}" "LINKER:-z,defs")
  set_target_properties(${target} PROPERTIES
    PREFIX "" LINK_DEPENDS "${exports}"
    C_STANDARD 11 C_VISIBILITY_PRESET hidden CXX_STANDARD 20 CXX_VISIBILITY_PRESET hidden)
endfunction()
