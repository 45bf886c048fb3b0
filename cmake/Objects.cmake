# A file that includes LibTorch takes longer to parse than to compile, so a target's files are compiled as one.
# File-local names must therefore differ within a target.
option(DRAWBAR_UNITY "Compile the files of a target as one translation unit" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# Lowers a target's optimization level, to save compile time on code that does no heavy work.
function(drawbar_optimize target level)
  target_compile_options(${target} PRIVATE "$<$<AND:$<COMPILE_LANGUAGE:C,CXX>,$<NOT:$<CONFIG:Debug>>>:${level}>")
endfunction()

# drawbar_add_objects(TARGET LEVEL FOLDER...) compiles the .cpp files of those folders.
function(drawbar_add_objects target level)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  add_library(${target} OBJECT ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${DRAWBAR_UNITY})
  drawbar_optimize(${target} ${level})
  # GCC would spend a sixth of its time collecting garbage among those headers. This gives it 1 GiB first.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=ggc-min-heapsize=1048576>)
endfunction()
