# What `make build` adds to .env/ on Linux. It is a file of its own because conda knows no selectors.
name: whelp
channels:
  - conda-forge
  - nodefaults
dependencies:
  - binutils
  - libgomp
  # Beyond the demo: on a machine with no GPU, `make demo` leaves out the rest.
  - libvulkan-loader
  - patchelf >=0.18
  - pip
  - pip:
      # For its C++ headers alone.
      - nvidia-cudnn-frontend ==1.23.0
  # Development only: `pip install` leaves out the rest.
  - mesa-lavapipe # a GPU in software, for the tests
  - llama.cpp * cpu* # the oracle for GGUF files
  # Lint. On macOS the compiler is a Clang of another version, which these could clash with.
  - clang-22 # for its own headers, which clang-tidy reads
  - clang-tools >=22,<23
