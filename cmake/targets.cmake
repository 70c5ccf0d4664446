if(APPLE)
  # The program runs on the environment's libc++, so what the system's own lacks (from_chars for floats) is there.
  add_compile_definitions(_LIBCPP_DISABLE_AVAILABILITY)
endif()

# A static library of everything in src/<name>, linked to the remaining arguments.
function(whelp_room name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${name}/*.cpp)
  add_library(whelp_${name} STATIC ${sources})
  target_include_directories(whelp_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(whelp_${name} PUBLIC ${ARGN})
endfunction()

# On Linux a target exports what a map in cmake/ names and nothing else. On macOS it must export the types of its
# exceptions too: libc++ compares them by address, so the program could not catch a hidden one.
function(whelp_export target map)
  if(LINUX)
    target_link_options(${target} PRIVATE
      LINKER:--no-undefined LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/${map})
  endif()
endfunction()

# The remaining arguments as lib/whelp/<name>.so, which is loaded when it is needed.
function(whelp_module name map)
  add_library(whelp_${name} MODULE ${ARGN})
  set_target_properties(whelp_${name} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} SUFFIX .so LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/whelp)
  whelp_export(whelp_${name} ${map})
  install(TARGETS whelp_${name} LIBRARY DESTINATION lib/whelp COMPONENT runtime)
endfunction()

# A back end: the current folder as a module.
function(whelp_backend name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
  list(FILTER sources EXCLUDE REGEX "/hopper/[^/]*$")  # compiled for an architecture of their own
  whelp_module(${name} backend.map ${sources})
  target_link_libraries(whelp_${name} PRIVATE whelp_device ${ARGN})
  add_dependencies(backends whelp_${name})
endfunction()
