# What builds, tests and lints whelp on any system. `make build` creates it in .env/.
# A package that belongs to Linux goes in environment-linux.yml.
name: whelp
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Build
  - cmake >=3.28
  - ninja
  - ccache
  - cxx-compiler >=2,<3
  # Libraries
  - cli11 >=2.4,<3
  - cpp-httplib >=0.43,<0.44
  - fmt 12.1.* # as PyTorch pins it, or else adding PyTorch after the demo would rebuild everything
  - libcurl >=8,<9
  - libhwy >=1.2,<2
  - libiconv >=1.17,<2
  - libutf8proc >=2.9,<3
  - nlohmann_json >=3.12,<3.13 # io/json.cpp extends its builder
  - onednn >=3.11,<4
  - openssl >=3,<4
  - pcre2 >=10.45,<10.48 # these know Unicode 16, as Hugging Face's tokenizers does
  - simdjson >=4,<5
  - tomlplusplus >=3.3,<4
  - xxhash >=0.8,<0.9
  - zlib >=1.3,<2
  - zstd >=1.5,<2
  # Beyond the demo: on a machine with no GPU, `make demo` leaves out the rest.
  - libparquet >=25,<26
  - wgpu-native >=27,<28
  - webgpu-headers 0.0.0.2024.11.12.* # the edition that wgpu-native 27 implements
  - libvulkan-headers
  # The Python module
  - python >=3.12,<3.14
  - nanobind >=2.9,<3
  - pip
  # Development only: `pip install` leaves out the rest.
  - scikit-build-core >=1.1,<2
  # Tests, oracles and peers
  - gtest >=1.15,<2
  - pytorch-cpu >=2.10,<3
  - transformers >=5,<6
  - peft >=0.18,<1
  - gguf >=0.17,<1
  - openai >=2,<3
  - pyarrow-core
  - pytest
  - openmpi >=4.1,<5
  # Lint
  - mypy
  - ruff
  - pip:
      - playwright >=1.50,<2 # drives the system's Chromium
      # The oracle for event files. conda-forge's build needs an older protobuf, which would hold PyTorch back.
      - tensorboard >=2.20,<3
