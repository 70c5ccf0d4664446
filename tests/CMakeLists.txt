find_package(GTest REQUIRED)
include(GoogleTest)

add_library(whelp_testing INTERFACE)
target_include_directories(whelp_testing INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(whelp_testing INTERFACE GTest::gtest_main)
# The tests' own code takes longer to optimize than to run.
target_compile_options(whelp_testing INTERFACE -O1)

# The program <folder>_test, from everything in tests/<folder>.
function(whelp_test folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_executable(${folder}_test ${sources})
  target_link_libraries(${folder}_test PRIVATE whelp_testing ${ARGN})
  gtest_discover_tests(${folder}_test DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endfunction()

foreach(room core io hub text data graph device quant nn models weights infer train api)
  whelp_test(${room} whelp_${room})
endforeach()
whelp_test(backends whelp_weights whelp_optim)
whelp_test(linked whelp_io)
whelp_link_backends(linked_test reference cpu)

add_library(whelp_lose_device MODULE probe/lose_device.cpp)
target_include_directories(whelp_lose_device SYSTEM PRIVATE ${WGPU_INCLUDE_DIR})
target_link_libraries(whelp_lose_device PRIVATE ${WGPU_LIBRARY} ${CMAKE_DL_LIBS})
set_target_properties(whelp_lose_device PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

add_executable(whelp_probe probe/main.cpp)
target_link_libraries(whelp_probe PRIVATE whelp_train)

add_executable(whelp_optimizer_probe probe/optimizers.cpp)
target_link_libraries(whelp_optimizer_probe PRIVATE whelp_api)

add_executable(whelp_text_probe probe/text.cpp)
target_link_libraries(whelp_text_probe PRIVATE whelp_text whelp_hub)

add_executable(whelp_blocks_probe probe/blocks.cpp)
target_link_libraries(whelp_blocks_probe PRIVATE whelp_core)
