# The environment's toolkit is there only if the system's would not do: see scripts/environment.
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No CUDA toolkit: the cuda back end is left out")
  return()
endif()

set(WHELP_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "As in CMAKE_CUDA_ARCHITECTURES; 80 or later")
set(CMAKE_CUDA_ARCHITECTURES ${WHELP_CUDA_ARCHITECTURES})
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

find_package(CUDAToolkit 13 REQUIRED)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS} PATHS /usr/include/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu REQUIRED)
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR} PATHS /usr/lib/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu REQUIRED)
file(GLOB python_packages ${CMAKE_PREFIX_PATH}/lib/python3*/site-packages)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${python_packages} PATH_SUFFIXES include REQUIRED)

whelp_backend(cuda CUDA::cudart_static CUDA::cublasLt CUDA::nvrtc ${CUDNN_LIBRARY})
target_compile_options(whelp_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-lineinfo;-Xcompiler=-Wall,-Wno-unknown-pragmas>")
# After the system's folders, so that a cuDNN in /usr/include does not bring another C library's headers with it.
set_source_files_properties(cudnn_attention.cpp PROPERTIES
  COMPILE_OPTIONS "-O1;-isystem${CUDNN_FRONTEND_INCLUDE_DIR};-idirafter${CUDNN_INCLUDE_DIR}"
  COMPILE_DEFINITIONS CUDNN_FRONTEND_SKIP_JSON_LIB)
