set(WHELP_CUDA_TOOLKIT any CACHE STRING "system, environment (the one in .env/), or any: the first that will do")
set(WHELP_CUDA_ARCHITECTURES "" CACHE STRING "As in CMAKE_CUDA_ARCHITECTURES, 80 or later; by default this machine's")

include(toolkit.cmake)
whelp_find_toolkit(nvcc)
if(NOT nvcc)
  set(lack "no toolkit was found with nvcc 13 or later, cuBLASLt, NVRTC and cuDNN 9")
  if(NOT WHELP_CUDA_TOOLKIT STREQUAL "any")
    message(FATAL_ERROR "The cuda back end was asked for, but ${lack}")
  endif()
  message(NOTICE "The cuda back end is left out: ${lack}")
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES ${WHELP_CUDA_ARCHITECTURES})
if(NOT WHELP_CUDA_ARCHITECTURES)
  whelp_native_architectures(${nvcc} CMAKE_CUDA_ARCHITECTURES)
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 89-real 90 100-real 120-real)
  endif()
endif()
message(STATUS "The cuda back end is built by ${nvcc} for ${CMAKE_CUDA_ARCHITECTURES}")

set(CMAKE_CUDA_COMPILER ${nvcc} CACHE STRING "The toolkit's nvcc")
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

find_package(CUDAToolkit 13 REQUIRED)
file(GLOB python_packages ${CMAKE_PREFIX_PATH}/lib/python3*/site-packages)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${python_packages} PATH_SUFFIXES include REQUIRED)

# Hopper's own instructions exist on no other architecture, older or newer.
file(GLOB hopper_sources CONFIGURE_DEPENDS hopper/*.cpp hopper/*.cu)
add_library(whelp_hopper OBJECT ${hopper_sources})
target_link_libraries(whelp_hopper PRIVATE whelp_device CUDA::cudart_static)
set_target_properties(whelp_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)

whelp_backend(cuda whelp_hopper CUDA::cudart_static CUDA::cublasLt CUDA::nvrtc ${CUDNN_LIBRARY})
whelp_embed(whelp_cuda formula_prelude elementwise/formula_prelude.cuh)
foreach(target whelp_cuda whelp_hopper)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-lineinfo;-Xcompiler=-Wall,-Wno-unknown-pragmas>")
endforeach()
# After the system's folders, so that a cuDNN in /usr/include does not bring another C library's headers with it.
set_source_files_properties(attention/cudnn_attention.cpp PROPERTIES
  COMPILE_OPTIONS "-O1;-isystem${CUDNN_FRONTEND_INCLUDE_DIR};-idirafter${CUDNN_INCLUDE_DIR}"
  COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB)
