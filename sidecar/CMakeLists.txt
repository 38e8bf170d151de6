gradkeel_module(sidecar/placement PUBLIC common)
gradkeel_module(sidecar/protocol PUBLIC common)
gradkeel_module(sidecar/cuda PUBLIC common_gpu)
gradkeel_module(sidecar/transport PUBLIC common PRIVATE common_crypto common_log)
gradkeel_module(sidecar/backend PUBLIC sidecar_placement sidecar_protocol PRIVATE sidecar_transport)
gradkeel_module(sidecar/backend/cpu PUBLIC sidecar_backend PRIVATE sidecar_arithmetic)
gradkeel_module(sidecar/arithmetic PUBLIC sidecar_protocol PRIVATE hwy::hwy)
# Highway compiles the kernels once per instruction set, by including their source again. These are
# the sets that would add build time and no speed to kernels that wait on memory.
target_include_directories(sidecar_arithmetic PRIVATE arithmetic)
set_source_files_properties(arithmetic/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(sidecar_arithmetic PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")
gradkeel_module(sidecar/backend/nccl PUBLIC sidecar_backend sidecar_cuda PRIVATE common_log)
gradkeel_module(sidecar/telemetry PUBLIC sidecar_protocol common_gpu PRIVATE prometheus-cpp::core)
gradkeel_module(sidecar/engine PUBLIC sidecar_backend sidecar_telemetry sidecar_transport PRIVATE common_log)
gradkeel_module(sidecar/client PRIVATE sidecar_arithmetic sidecar_cuda sidecar_placement sidecar_protocol)
gradkeel_module(sidecar/launcher PUBLIC sidecar_protocol common_gpu)
gradkeel_module(sidecar PRIVATE sidecar_arithmetic sidecar_backend_cpu sidecar_backend_nccl sidecar_client sidecar_engine common_flags common_http common_log)

gradkeel_program(gradkeel-sidecar main.cc sidecar common)
gradkeel_program(gradkeel-launcher launcher/main.cc sidecar_launcher common_flags)
gradkeel_needs_only_glibc(gradkeel-launcher)

add_library(libgradkeel SHARED $<TARGET_OBJECTS:sidecar_client>)
target_link_libraries(libgradkeel PRIVATE sidecar_arithmetic sidecar_cuda sidecar_placement sidecar_protocol)
target_link_options(libgradkeel PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/client/exports.map
  LINKER:--no-undefined)
target_include_directories(libgradkeel INTERFACE $<BUILD_INTERFACE:${GRADKEEL_DIST}/include>)
set_target_properties(libgradkeel PROPERTIES OUTPUT_NAME gradkeel LIBRARY_OUTPUT_DIRECTORY ${GRADKEEL_DIST}/lib)
gradkeel_needs_only_glibc(libgradkeel)
add_dependencies(programs libgradkeel)

configure_file(client/gradkeel.h ${GRADKEEL_DIST}/include/gradkeel.h COPYONLY)
file(GLOB_RECURSE python_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} python/*.py python/*py.typed)
file(REMOVE_RECURSE ${GRADKEEL_DIST}/python)
foreach(file ${python_files})
  configure_file(${file} ${GRADKEEL_DIST}/${file} COPYONLY)
endforeach()
