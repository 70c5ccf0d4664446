# Each target first creates what it lacks: the environment in .env/, then the build in build/.

# auto: a CUDA toolkit that is here, else one installed in .env/ if there is an NVIDIA driver, else none.
# system, install and off each choose one of these three.
CUDA ?= auto
# As in CMAKE_CUDA_ARCHITECTURES. By default those of this machine's GPUs, or Ampere to Blackwell if it has none.
CUDA_ARCHITECTURES ?=
export CUDA CUDA_ARCHITECTURES

# What `make demo` trains on: files and folders, as a shell reads them.
DATA ?= src app include docs

# Where `make install` puts the program and the C++ library.
PREFIX ?= /usr/local

BIN := .env/bin
SOURCES = $$(find app bench examples include python src tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
# Python outside the tests, with or without an extension.
SCRIPTS = $$(find bench examples python scripts -type f \( -name '*.py' -o -name '*.pyi' -o ! -name '*.*' -exec grep -q '^.!/.*python' {} \; \) -print)
# The sanitizers' build has no Python module.
WITHOUT_PACKAGE = $$(grep -lE '^(import|from) whelp' tests/python/*.py | sed 's/^/--ignore=/')

.PHONY: build demo install wheel test sanitize lint docs format configure environment clean
.NOTPARALLEL:

build: configure
	$(BIN)/cmake --build --preset release

# It installs and builds only what it runs; the other targets add the rest.
demo:
	@scripts/configure demo
	$(BIN)/cmake --build --preset release --target whelp
	@run=$$(mktemp -d build/demo-XXXXXX) && set -x && \
	  build/bin/whelp train $(DATA) --model gpt2-tiny --steps 1200 --sample-every 0 --out "$$run" && \
	  build/bin/whelp generate "$$run"

install: configure
	$(BIN)/cmake --build --preset release --target whelp
	$(BIN)/cmake --install build --prefix "$(PREFIX)"

wheel: configure
	$(BIN)/cmake --build --preset release --target whelp whelp_python
	$(BIN)/python scripts/make_wheel.py dist

test: build
	$(BIN)/ctest --preset release
	$(BIN)/python -m pytest

sanitize: export LSAN_OPTIONS = suppressions='$(CURDIR)/tests/leaks.supp':print_suppressions=0
sanitize: environment
	$(BIN)/cmake --preset sanitize
	$(BIN)/cmake --build --preset sanitize
	$(BIN)/ctest --preset sanitize
	WHELP=build-sanitize/bin/whelp $(BIN)/python -m pytest $(WITHOUT_PACKAGE)

lint: configure
	@$(BIN)/clang-format --dry-run --Werror $(SOURCES)
	@$(BIN)/ruff check . $(SCRIPTS)
	@$(BIN)/ruff format --check . $(SCRIPTS)
	@$(BIN)/python -m mypy $(SCRIPTS)
	@$(BIN)/python scripts/tidy.py

# The pages that are written from the code.
docs: configure
	$(BIN)/cmake --build --preset release --target whelp_python
	PYTHONPATH=build/python $(BIN)/python scripts/settings_page.py

format: environment
	@$(BIN)/clang-format -i $(SOURCES)
	@$(BIN)/ruff check --select I --fix . $(SCRIPTS)
	@$(BIN)/ruff format . $(SCRIPTS)

configure:
	@scripts/configure

environment:
	@scripts/environment

clean:
	rm -rf build build-sanitize dist
