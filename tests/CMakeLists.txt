find_package(GTest REQUIRED)

function(gradkeel_tests name)
  cmake_parse_arguments(ARG "" "" "FILES;LINK" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_FILES})
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${ARG_LINK} GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

add_subdirectory(gpu-sim)

gradkeel_tests(common_tests FILES unit/common/*.cc LINK common_yaml common_gpu gpu_sim_support)
gradkeel_tests(operator_tests FILES unit/operator/*.cc LINK operator_control cli)
gradkeel_tests(launcher_tests FILES unit/launcher/*.cc LINK sidecar_launcher sidecar_telemetry cli gpu_sim_support)
gradkeel_tests(engine_tests FILES unit/engine/*.cc integration/*.cc
  LINK sidecar_engine sidecar_backend_cpu sidecar_client hwy::hwy common_gpu gpu_sim_support
  $<TARGET_NAME_IF_EXISTS:sidecar_backend_nccl>)

# The tests run it as a rank.
add_executable(allreduce_in_c ../examples/allreduce.c)
target_link_libraries(allreduce_in_c PRIVATE libgradkeel)
