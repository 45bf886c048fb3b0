# Stands in for Drawbar's own project in a wheel's build: it compiles nothing, and installs what BUILD_FOLDER has.
cmake_minimum_required(VERSION 3.24)
project(Built NONE)
foreach(component Unspecified wheel)
  install(CODE "execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND [[${CMAKE_COMMAND}]]
    --install [[${BUILD_FOLDER}]] --component ${component} --prefix \"\${CMAKE_INSTALL_PREFIX}\")")
endforeach()
