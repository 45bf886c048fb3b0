# Gives a wheel's build the compiler and the libraries of wheel-environment.yml, which tools/dev installs.
execute_process(COMMAND bash "${CMAKE_CURRENT_LIST_DIR}/../tools/dev" wheel --environment
  OUTPUT_VARIABLE environment OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
set(CMAKE_C_COMPILER "${environment}/bin/x86_64-conda-linux-gnu-gcc")
set(CMAKE_CXX_COMPILER "${environment}/bin/x86_64-conda-linux-gnu-g++")
list(PREPEND CMAKE_PREFIX_PATH "${environment}")
