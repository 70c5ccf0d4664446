# The package in build/python/whelp/, laid out as in the wheel. Its Python files are links, so an edit needs no build.
find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module Development.SABIModule)
find_package(nanobind CONFIG REQUIRED HINTS ${Python_SITELIB}/nanobind/cmake)

set(package ${CMAKE_CURRENT_BINARY_DIR}/whelp)

file(GLOB sources CONFIGURE_DEPENDS src/*.cpp)
nanobind_add_module(whelp_python STABLE_ABI NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(whelp_python PRIVATE whelp::whelp fmt::fmt)
target_compile_definitions(whelp_python PRIVATE WHELP_VERSION="${PROJECT_VERSION}")
set_target_properties(whelp_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package}
  INSTALL_RPATH ${origin}/../../lib)
add_dependencies(whelp_python backends)

file(GLOB linked ${package}/*.py ${package}/*.pyi)
file(REMOVE ${linked} ${package}/py.typed)
file(MAKE_DIRECTORY ${package})
file(GLOB files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/whelp whelp/*.py whelp/*.pyi whelp/py.typed)
foreach(file IN LISTS files)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/whelp/${file} ${package}/${file} SYMBOLIC)
endforeach()
file(CREATE_LINK ../../bin ${package}/bin SYMBOLIC)

install(TARGETS whelp_python LIBRARY DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY whelp/ DESTINATION . COMPONENT python EXCLUDE_FROM_ALL PATTERN __pycache__ EXCLUDE)
