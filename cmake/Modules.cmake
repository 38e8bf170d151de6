# The programs, the client library and the Python package are built into one relocatable tree.
set(GRADKEEL_DIST ${PROJECT_BINARY_DIR}/dist)
add_custom_target(programs)

# The sanitizer builds have too few units to gain from this.
function(gradkeel_standard_headers name)
  if(NOT GRADKEEL_SANITIZE)
    file(CONFIGURE OUTPUT standard.cc CONTENT "")
    add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/standard.cc)
    target_precompile_headers(${name} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/standard.h)
    target_compile_options(${name} PRIVATE ${ARGN})
    set_target_properties(${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  endif()
endfunction()
gradkeel_standard_headers(standard_headers)

# gradkeel_precompiled(TARGET [HEADERS]): the target takes the headers, and the options that they were made with.
function(gradkeel_precompiled target)
  set(headers ${ARGN} standard_headers)
  list(GET headers 0 headers)
  if(TARGET ${headers})
    target_precompile_headers(${target} REUSE_FROM ${headers})
    get_target_property(options ${headers} COMPILE_OPTIONS)
    target_compile_options(${target} PRIVATE ${options} -fpch-preprocess) # for ccache
  endif()
endfunction()

# Instrumented code is slow to optimise, which pays only where the tests spend their time.
function(gradkeel_unoptimised_under_sanitizers target)
  if(GRADKEEL_SANITIZE)
    target_compile_options(${target} PRIVATE -O0)
  endif()
endfunction()

# For code that parses no input, where counting branches would only slow the tests that share the fuzzers' build.
function(gradkeel_without_fuzzer_coverage target)
  if(GRADKEEL_SANITIZE MATCHES fuzzer)
    target_compile_options(${target} PRIVATE -fno-sanitize=fuzzer-no-link)
  endif()
endfunction()

# A library of one folder's sources, main.cc aside: `sidecar/server` becomes `sidecar_server`.
# Its include path holds only that folder's headers, so including what is not linked fails to build.
function(gradkeel_module folder)
  cmake_parse_arguments(ARG "" "" "PUBLIC;PRIVATE" ${ARGN})
  string(REPLACE "/" "_" target ${folder})
  set(include ${PROJECT_BINARY_DIR}/include/${target})
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/${folder}/*.h)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${folder}/*.cc)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")

  file(REMOVE_RECURSE ${include})
  file(MAKE_DIRECTORY ${include}/${folder})
  foreach(header ${headers})
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${header} ${include}/${header} SYMBOLIC)
  endforeach()

  add_library(${target} STATIC ${sources})
  gradkeel_precompiled(${target})
  if(folder MATCHES "^(cli|operator|common/(flags|http|log)$|trainer/launcher)")
    gradkeel_unoptimised_under_sanitizers(${target})
  endif()
  target_include_directories(${target} PUBLIC ${include})
  target_link_libraries(${target} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# Stops the build if `target` links, directly or not, a target whose name matches `pattern`.
function(gradkeel_forbid_link target pattern)
  set(unvisited ${target})
  while(unvisited)
    list(POP_FRONT unvisited next)
    if(next MATCHES "${pattern}")
      message(FATAL_ERROR "${target} may not link ${next}")
    elseif(TARGET ${next})
      get_target_property(linked ${next} LINK_LIBRARIES)
      if(linked)
        list(APPEND unvisited ${linked})
      endif()
    endif()
  endwhile()
endfunction()

function(gradkeel_program name main)
  add_executable(${name} ${main})
  target_link_libraries(${name} PRIVATE ${ARGN})
  target_compile_definitions(${name} PRIVATE GRADKEEL_VERSION="${PROJECT_VERSION}")
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${GRADKEEL_DIST}/bin BUILD_RPATH "$ORIGIN/../lib")
  add_dependencies(programs ${name})
endfunction()

# For what runs in users' images: nothing but glibc is loaded, whatever the image's library path holds.
function(gradkeel_needs_only_glibc target)
  target_link_options(${target} PRIVATE -static-libstdc++ -static-libgcc)
  set_target_properties(${target} PROPERTIES SKIP_BUILD_RPATH ON)
endfunction()
