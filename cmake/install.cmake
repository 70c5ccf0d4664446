# The wheel takes the components `runtime` and `python`, and does its own bundling.
include(CMakePackageConfigHelpers)

install(TARGETS whelp RUNTIME DESTINATION bin COMPONENT runtime)
install(TARGETS whelp_library EXPORT whelp-targets
  LIBRARY DESTINATION lib COMPONENT runtime NAMELINK_COMPONENT development
  INCLUDES DESTINATION include)
install(DIRECTORY include/whelp DESTINATION include COMPONENT development)
install(EXPORT whelp-targets NAMESPACE whelp:: DESTINATION lib/cmake/whelp COMPONENT development)
install(FILES LICENSE DESTINATION share/whelp COMPONENT development)

set(environment ${PROJECT_SOURCE_DIR}/.env)
file(GLOB libstdcxx ${environment}/conda-meta/libstdcxx-[0-9]*.json)
string(REGEX REPLACE ".*/libstdcxx-([0-9.]+)-.*" "\\1" libstdcxx_version "${libstdcxx}")

set(config ${PROJECT_BINARY_DIR}/package/whelp-config)
configure_package_config_file(cmake/whelp-config.cmake.in ${config}.cmake INSTALL_DESTINATION lib/cmake/whelp)
write_basic_package_version_file(${config}-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${config}.cmake ${config}-version.cmake DESTINATION lib/cmake/whelp COMPONENT development)

if(LINUX AND EXISTS ${environment}/conda-meta)
  install(CODE "
    message(STATUS \"Bundling the environment's libraries\")
    execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND \"${environment}/bin/python\"
      \"${PROJECT_SOURCE_DIR}/scripts/bundle.py\" \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}\")"
    COMPONENT bundled)
endif()
