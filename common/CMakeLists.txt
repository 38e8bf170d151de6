# These use no third-party library at run time, since the client library and the launcher link them.
gradkeel_module(common/text)
gradkeel_module(common/error PRIVATE common_text)
gradkeel_module(common/os PUBLIC common_error common_text Threads::Threads)
gradkeel_module(common/job PUBLIC common_os)
gradkeel_module(common/ipc PUBLIC common_job)
gradkeel_module(common/placement PUBLIC common_job)
gradkeel_module(common/flags PUBLIC common_os PRIVATE CLI11::CLI11)
gradkeel_module(common/worker PUBLIC common_ipc common_placement PRIVATE common_flags nlohmann_json::nlohmann_json)

# Headers alone: the driver, NVML and NCCL are loaded at run time.
add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE ${NVML_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})
gradkeel_module(common/gpu PUBLIC common_job cuda_headers PRIVATE ${CMAKE_DL_LIBS})
gradkeel_module(common/cuda PUBLIC common_gpu)

gradkeel_module(common/arithmetic PUBLIC common_ipc PRIVATE hwy::hwy)
gradkeel_without_fuzzer_coverage(common_arithmetic)
# Highway compiles the kernels once per instruction set, by including their source again. These are
# the sets that would add build time and no speed to kernels that wait on memory.
target_include_directories(common_arithmetic PRIVATE arithmetic)
set_source_files_properties(arithmetic/kernels.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(common_arithmetic PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")

# These load libraries, so nothing under trainer/ may link them.
gradkeel_module(common/log PUBLIC common_os PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog)
gradkeel_module(common/archive PUBLIC common_os PRIVATE ZLIB::ZLIB)
gradkeel_module(common/crypto PUBLIC common_os PRIVATE OpenSSL::SSL OpenSSL::Crypto)

# libyaml reads, and yaml-cpp writes.
gradkeel_module(common/yaml PUBLIC common_job nlohmann_json::nlohmann_json PRIVATE ${LIBYAML_LIBRARY} yaml-cpp::yaml-cpp)
target_include_directories(common_yaml SYSTEM PRIVATE ${LIBYAML_INCLUDE_DIR})

# The header alone: httplib's CMake target would add compression libraries that nothing here uses.
gradkeel_module(common/http PUBLIC common_os PRIVATE OpenSSL::SSL OpenSSL::Crypto)
target_include_directories(common_http SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})
