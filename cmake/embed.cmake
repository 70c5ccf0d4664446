# Compiles the text files that match a pattern into a target. `#include "<name>.inc"` then expands to one
# `{"file name without extension", "contents"},` for each file, sorted by name. KEEP_EXTENSIONS gives whole names.
function(whelp_embed target name pattern)
  file(GLOB files CONFIGURE_DEPENDS ${pattern})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(entries "")
  foreach(file IN LISTS files)
    if("KEEP_EXTENSIONS" IN_LIST ARGN)
      cmake_path(GET file FILENAME key)
    else()
      cmake_path(GET file STEM LAST_ONLY key)
    endif()
    file(READ ${file} text)
    string(APPEND entries "{\"${key}\", R\"embedded(${text})embedded\"},\n")
  endforeach()
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/embedded/${name}.inc CONTENT "@entries@" @ONLY)
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/embedded)
endfunction()

# Lists the sources in a folder for a target. `#include "<name>.inc"` then expands to one
# `WHELP_LISTED(file name without extension)` for each, sorted by name.
function(whelp_list target name pattern)
  file(GLOB files CONFIGURE_DEPENDS ${pattern})
  list(TRANSFORM files REPLACE "^.*/([^/]*)\\.[^.]*$" "WHELP_LISTED(\\1)\n")
  list(JOIN files "" entries)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/embedded/${name}.inc CONTENT "@entries@" @ONLY)
  target_include_directories(${target} PRIVATE ${PROJECT_BINARY_DIR}/embedded)
endfunction()
