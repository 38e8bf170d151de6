# `common` itself uses no third-party library, since the client library and the launcher link it.
gradkeel_module(common PUBLIC Threads::Threads)
gradkeel_module(common/log PUBLIC common PRIVATE nlohmann_json::nlohmann_json spdlog::spdlog)
gradkeel_module(common/crypto PUBLIC common PRIVATE OpenSSL::Crypto)
gradkeel_module(common/flags PUBLIC common PRIVATE CLI11::CLI11)
gradkeel_module(common/yaml PUBLIC common nlohmann_json::nlohmann_json PRIVATE yaml-cpp::yaml-cpp)

# The header alone: httplib's CMake target would add compression libraries that nothing here uses.
gradkeel_module(common/http PUBLIC common PRIVATE OpenSSL::SSL OpenSSL::Crypto)
target_include_directories(common_http SYSTEM PRIVATE ${HTTPLIB_INCLUDE_DIR})

# Headers alone again: the driver, NVML and NCCL are loaded at run time.
add_library(cuda_headers INTERFACE)
target_include_directories(cuda_headers SYSTEM INTERFACE ${NVML_INCLUDE_DIR} ${NCCL_INCLUDE_DIR})
gradkeel_module(common/gpu PUBLIC common cuda_headers PRIVATE ${CMAKE_DL_LIBS})
