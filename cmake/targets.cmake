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

# A back end: the current folder as a module or, under WHELP_STATIC_BACKENDS, as objects.
function(whelp_backend name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
  list(FILTER sources EXCLUDE REGEX "/hopper/[^/]*$")  # compiled for an architecture of their own
  if(WHELP_STATIC_BACKENDS)
    add_library(whelp_${name} OBJECT ${sources})
  else()
    whelp_module(${name} backend.map ${sources})
  endif()
  target_link_libraries(whelp_${name} PRIVATE whelp_device ${ARGN})
  add_dependencies(backends whelp_${name})
  set_property(TARGET backends APPEND PROPERTY WHELP_NAMES ${name})
endfunction()

# Links the back ends that the remaining arguments name into a target, which then loads no others.
function(whelp_link_backends target)
  set(declarations "")
  set(branches "")
  foreach(name IN LISTS ARGN)
    get_target_property(libraries whelp_${name} LINK_LIBRARIES)
    target_link_libraries(${target} PRIVATE ${libraries})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:whelp_${name}>)
    string(APPEND declarations "WHELP_BACKEND_ENTRY_POINT(${name});\n")
    string(APPEND branches "  if (name == \"${name}\") return *whelp_backend_v3_${name}();\n")
  endforeach()
  configure_file(${PROJECT_SOURCE_DIR}/cmake/linked_backends.cpp.in ${target}_backends.cpp @ONLY)
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${target}_backends.cpp)
endfunction()
