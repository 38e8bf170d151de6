# Builds with the compiler and libraries of environment.yml, wherever the host's own stand. It comes before project().
execute_process(COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/scripts/setup compiler
  OUTPUT_VARIABLE toolchain OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "scripts/setup could not install the compiler and the libraries, for the reason above.")
endif()

set(CMAKE_C_COMPILER ${toolchain}/bin/x86_64-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${toolchain}/bin/x86_64-conda-linux-gnu-g++)
set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_CURRENT_SOURCE_DIR}/scripts/lib/cached-compile ${toolchain}/bin/ccache)
list(PREPEND CMAKE_PREFIX_PATH ${toolchain})
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
set(CMAKE_CXX_FLAGS_RELEASE -O2 CACHE STRING "")
