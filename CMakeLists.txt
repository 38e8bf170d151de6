cmake_minimum_required(VERSION 3.25)
project(gradkeel VERSION 0.1.0 LANGUAGES C CXX)

set(GRADKEEL_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize")
option(BUILD_TESTING "Build the tests" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# Contracted multiply-adds would make results depend on the processor.
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion
  -Wno-missing-field-initializers -Werror -fPIC -ffp-contract=off -ffunction-sections -fstack-protector-strong)
add_link_options(LINKER:--as-needed LINKER:--gc-sections LINKER:--disable-new-dtags LINKER:-z,relro,-z,now)
if(GRADKEEL_SANITIZE)
  # Parsing the standard headers is most of a file's time, so these builds take a folder's files together.
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
  add_compile_options(-fsanitize=${GRADKEEL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${GRADKEEL_SANITIZE})
endif()

foreach(package Threads CLI11 OpenSSL hwy nlohmann_json prometheus-cpp spdlog yaml-cpp)
  find_package(${package} REQUIRED)
endforeach()
include(cmake/Modules.cmake)

add_subdirectory(common)
add_subdirectory(sidecar)
add_subdirectory(operator)
add_subdirectory(cli)
if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
