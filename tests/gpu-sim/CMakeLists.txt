# One core holds all the code, since the three stand-ins share one machine and one set of faults.
file(GLOB sources CONFIGURE_DEPENDS core/*.cc cuda/*.cc nccl/*.cc nvml/*.cc)
add_library(gpusim SHARED ${sources})
gradkeel_precompiled(gpusim)
gradkeel_without_fuzzer_coverage(gpusim)
target_include_directories(gpusim PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(gpusim PRIVATE common_os cuda_headers ${CMAKE_DL_LIBS})
target_link_options(gpusim PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  LINKER:-Bsymbolic LINKER:-z,nodelete)
set(folder ${PROJECT_BINARY_DIR}/gpu-sim)
set_target_properties(gpusim PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${folder} CXX_VISIBILITY_PRESET default)
# The sanitizers must see the C++ runtime's own locks, and their functions are in the program that loads this.
if(NOT GRADKEEL_SANITIZE)
  gradkeel_needs_only_glibc(gpusim)
  target_link_options(gpusim PRIVATE LINKER:--no-undefined)
endif()

# Each stand-in is an empty library under the real name. The loader finds its functions in the core.
add_custom_target(gpu_sim)
file(CONFIGURE OUTPUT empty.c CONTENT "typedef int empty;\n")
foreach(file libcuda.so.1 libnvidia-ml.so.1 libnccl.so.2)
  add_library(sim_${file} SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.c)
  target_link_libraries(sim_${file} PRIVATE -Wl,--no-as-needed gpusim)
  set_target_properties(sim_${file} PROPERTIES OUTPUT_NAME ${file} PREFIX "" SUFFIX "" LINKER_LANGUAGE C
    LIBRARY_OUTPUT_DIRECTORY ${folder} BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN" EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(gpu_sim sim_${file})
endforeach()

# A profiler plugin that writes down its calls: one library for each version of the interface, and one with 3 to 5.
foreach(version 3 4 5 6 0)
  add_library(sim_recorder_${version} SHARED recorder/recorder.cc)
  target_include_directories(sim_recorder_${version} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_definitions(sim_recorder_${version} PRIVATE ONLY_VERSION=${version})
  set_target_properties(sim_recorder_${version} PROPERTIES OUTPUT_NAME nccl-profiler-recorder-v${version}
    LIBRARY_OUTPUT_DIRECTORY ${folder} EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(gpu_sim sim_recorder_${version})
endforeach()
set_target_properties(sim_recorder_0 PROPERTIES OUTPUT_NAME nccl-profiler-recorder EXPORT_COMPILE_COMMANDS ON)

# For C++ tests: simulated_machine.h, and the stand-ins built first.
# The folder's path is in a file of its own, so that clones share the compiler's cache for the tests.
file(CONFIGURE OUTPUT libraries.c CONTENT "const char* const gpu_sim_libraries = \"${folder}\";\n")
add_library(gpu_sim_support STATIC ${CMAKE_CURRENT_BINARY_DIR}/libraries.c)
set_target_properties(gpu_sim_support PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_link_libraries(gpu_sim_support INTERFACE common_os ${CMAKE_DL_LIBS})
add_dependencies(gpu_sim_support gpu_sim)
