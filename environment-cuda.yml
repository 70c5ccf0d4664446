# The CUDA toolkit. `make build` adds it to .env/ where there is an NVIDIA driver but no toolkit that will do.
name: whelp
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cuda-version 13.0.*
  - cuda-cccl
  - cuda-cudart-static
  - cuda-nvcc
  - cuda-nvrtc-dev
  - cudnn >=9.12,<10
  - libcublas-dev
  - libcurand-dev # for one header, which clang-tidy reads
