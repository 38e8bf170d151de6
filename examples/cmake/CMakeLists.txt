# A project of its own, built against an installed gradkeel. See docs/c-api.md.
cmake_minimum_required(VERSION 3.16)
project(mean LANGUAGES CXX)

find_package(gradkeel 0.1 REQUIRED)

add_executable(mean mean.cc)
target_compile_features(mean PRIVATE cxx_std_17)
target_link_libraries(mean PRIVATE gradkeel::gradkeel)
