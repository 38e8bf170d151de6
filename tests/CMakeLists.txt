find_package(GTest REQUIRED)

# The tests' own code builds in little more than half the time with -Og. What they test is optimised as always.
gradkeel_standard_headers(test_headers -Og)

function(gradkeel_tests name)
  cmake_parse_arguments(ARG "" "" "FILES;LINK" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS ${ARG_FILES})
  add_executable(${name} ${sources})
  gradkeel_precompiled(${name} test_headers)
  gradkeel_without_fuzzer_coverage(${name})
  gradkeel_unoptimised_under_sanitizers(${name})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${ARG_LINK} GTest::gmock GTest::gtest_main)
  # With its full output, which names a test that crashes or hangs.
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

add_subdirectory(fuzz)
add_subdirectory(gpu-sim)

gradkeel_tests(simulator_tests FILES gpu-sim/tests/*.cc LINK gpu_sim_support gpusim cuda_headers)

gradkeel_tests(common_tests FILES common/gpu/*.cc common/job/*.cc common/log/*.cc common/os/*.cc common/placement/*.cc
  common/text/*.cc common/yaml/*.cc LINK common_log common_yaml common_gpu common_placement gpu_sim_support)

gradkeel_tests(cli_tests FILES cli/*/*.cc LINK cli_local)

# Under a sanitizer, only the tests that start threads are worth their build time.
set(operator_test_files operator/*/*.cc)
if(GRADKEEL_SANITIZE)
  set(operator_test_files operator/admission/*.cc operator/controller/*.cc operator/kube/*.cc)
endif()
gradkeel_tests(operator_tests FILES ${operator_test_files} LINK operator_controller)

gradkeel_tests(launcher_tests FILES trainer/launcher/*.cc common/worker/*.cc LINK trainer_launcher common_flags)

# The monitor and the restarts' decisions, in virtual time. It links no backend, no server and no sockets.
gradkeel_tests(sidecar_monitor_tests FILES sidecar/monitor/*.cc sidecar/peer/messages/*.cc sidecar/restart/*.cc
  LINK sidecar_monitor sidecar_restart trainer_nccl_plugin)

gradkeel_tests(sidecar_telemetry_tests FILES sidecar/telemetry/*.cc LINK sidecar_telemetry gpu_sim_support
  prometheus-cpp::core)

if(GRADKEEL_SANITIZE)
  # These repeat the other tests' steps for a thousand pods or for hours of virtual time, which takes a sanitizer minutes.
  set(left_out *RestartCost* RestartMessages.* *.WithoutATimeoutALateRankIsOnlyWarnedOf/*
    *.NothingIsTimedBeforeTheFirstCollectiveHasFinished/*)
  # A job in virtual time has one thread, so it cannot race.
  if(GRADKEEL_SANITIZE STREQUAL thread)
    list(APPEND left_out DebuggingTest.* MonitorTest.* StallTest.* WatchedCalls.* WatchedStallTest.* Restarts*)
  endif()
  list(JOIN left_out : left_out)
  set_tests_properties(sidecar_monitor_tests PROPERTIES ENVIRONMENT "GTEST_FILTER=-${left_out}")
endif()

# The sidecar, with the client and all else that a collective passes through.
gradkeel_tests(sidecar_tests
  FILES sidecar/*.cc sidecar/backend/*.cc sidecar/backend/*/*.cc sidecar/peer/*.cc sidecar/server/*.cc
    sidecar/snapshot/*.cc trainer/client/*.cc common/arithmetic/*.cc common/ipc/*.cc
  LINK sidecar_server sidecar_backend_cpu sidecar_backend_nccl trainer_client common_arithmetic common_crypto
  gpu_sim_support nlohmann_json::nlohmann_json)
# scripts/test-gpu puts it beside the programs.
set_target_properties(sidecar_tests PROPERTIES BUILD_RPATH "$ORIGIN/../lib")
find_library(NCCL_LIBRARY nccl REQUIRED)
cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_folder)
target_compile_definitions(sidecar_tests PRIVATE REAL_NCCL_FOLDER="${nccl_folder}")

# What the NCCL plugin's events cost. They replace malloc, so they are not for a sanitizer build.
if(NOT GRADKEEL_SANITIZE)
  add_library(empty_plugin MODULE support/empty_plugin.cc)
  target_link_libraries(empty_plugin PRIVATE trainer_nccl_plugin)
  gradkeel_tests(nccl_plugin_tests FILES trainer/nccl_plugin/*.cc LINK trainer_nccl_plugin)
  target_compile_definitions(nccl_plugin_tests PRIVATE PLUGIN="$<TARGET_FILE:nccl-profiler-gradkeel>"
    EMPTY_PLUGIN="$<TARGET_FILE:empty_plugin>")
  add_executable(plugin_cost benchmarks/plugin_cost.cc)
  target_include_directories(plugin_cost PRIVATE .)
  target_link_libraries(plugin_cost PRIVATE trainer_nccl_plugin common_flags)
  add_dependencies(nccl_plugin_tests nccl-profiler-gradkeel empty_plugin)
  add_dependencies(plugin_cost nccl-profiler-gradkeel empty_plugin)
endif()

# The tests run it as a rank.
add_executable(allreduce_in_c ../examples/allreduce.c)
target_link_libraries(allreduce_in_c PRIVATE libgradkeel)
add_executable(store_in_c ../examples/store.c)
target_link_libraries(store_in_c PRIVATE libgradkeel)

# Linked to the toolkit's stub, with no run path to it: the driver or the simulator is found at run time.
find_library(CUDA_STUB cuda PATH_SUFFIXES stubs targets/x86_64-linux/lib/stubs REQUIRED)
add_executable(allreduce_gpu_in_c ../examples/allreduce_gpu.c)
target_link_libraries(allreduce_gpu_in_c PRIVATE libgradkeel cuda_headers ${CUDA_STUB})
set_target_properties(allreduce_gpu_in_c PROPERTIES BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH "/gradkeel/tools/lib;$ORIGIN/../lib;$ORIGIN/../dist/lib")
