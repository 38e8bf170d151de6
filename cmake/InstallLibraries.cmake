# At install time: copies the shared libraries that `programs` need, but for the system's own.
# Each is one file under the name that is loaded, since a wheel cannot hold links.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${programs} RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread)\\.so" POST_EXCLUDE_REGEXES "^(/usr)?/lib")

set(folder "${CMAKE_INSTALL_PREFIX}/lib/gradkeel")
foreach(library ${libraries})
  cmake_path(GET library FILENAME name)
  file(REAL_PATH "${library}" contents)
  file(INSTALL "${contents}" DESTINATION "${folder}" RENAME "${name}" TYPE FILE)
  execute_process(COMMAND "${strip}" --strip-unneeded "$ENV{DESTDIR}${folder}/${name}" COMMAND_ERROR_IS_FATAL ANY)
endforeach()

# The compiler adds its own folder to the run path, and that is the builder's.
foreach(program ${programs})
  cmake_path(GET program FILENAME name)
  file(RPATH_SET FILE "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/bin/${name}" NEW_RPATH "${run_path}")
endforeach()
