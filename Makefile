# Each target does all the set-up that it needs. CONTRIBUTING.md lists them.
BUILD ?= build
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=

# CMake, Ninja and the Python packages go in .venv. Name another PYTHON to use the packages that it already has.
VENV := .venv
PYTHON ?= $(VENV)/bin/python
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.hpp' '*.cpp' '*.cuh' '*.cu')
configure = cmake -S . -B $(1) -G Ninja $(2) $(CMAKE_FLAGS)
python_path = $(shell $(PYTHON) -c 'import sys; print(sys.executable)')
python_group = $(if $(filter $(VENV)/%,$(PYTHON)),$(VENV)/.$(1),$(VENV)/.tools)

.PHONY: command demo test test-cpp test-python test-wheel configure-python lint lint-format lint-python lint-tidy \
        format sanitize fuzz clean test-vllm test-sglang
.NOTPARALLEL:  # the targets share a build folder, in which Ninja runs the jobs

command: $(VENV)/.tools
	$(call configure,$(BUILD))
	cmake --build $(BUILD) -j $(JOBS) --target moefuse_cli

demo: command
	$(BUILD)/moefuse demo

test: test-cpp test-python

test-cpp: $(VENV)/.tools
	$(call configure,$(BUILD))
	cmake --build $(BUILD) -j $(JOBS)
	ctest --test-dir $(BUILD) --output-on-failure --no-tests=error

configure-python: $(call python_group,test)
	$(call configure,$(BUILD),-DMOEFUSE_PYTHON=ON -DPython_EXECUTABLE="$(python_path)")

test-python: configure-python
	cmake --build $(BUILD) -j $(JOBS)
	PYTHONPATH="$(abspath $(BUILD))/site" $(PYTHON) -m pytest $(PYTEST_FLAGS)

test-wheel: PYTEST_FLAGS = -m wheel
test-wheel: test-python

# Each host pins its own torch, so each has its own environment. Installing moefuse there adds the entry points.
HOSTS ?= $(VENV)/hosts
test-vllm test-sglang: test-%: $(HOSTS)/%/.installed
	$(HOSTS)/$*/bin/python -m pip install --quiet --no-deps . \
	  -Cbuild-dir=$(BUILD)-hosts -Ccmake.define.MOEFUSE_CUDA=OFF
	$(HOSTS)/$*/bin/python -m pytest tests/hosts/test_$*.py $(PYTEST_FLAGS)

$(HOSTS)/%/.installed: pyproject.toml | $(VENV)/.tools
	$(VENV)/bin/python -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install --group $*
	touch $@

lint: lint-format lint-python lint-tidy

lint-format:
	@clang-format-22 --dry-run --Werror $(SOURCES)

lint-python: $(call python_group,lint)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

lint-tidy: configure-python
	@BUILD=$(BUILD) JOBS=$(JOBS) .ci/tidy $(filter %.cpp %.cu,$(SOURCES))

format: $(call python_group,lint)
	@clang-format-22 -i $(SOURCES)
	$(PYTHON) -m ruff format

SANITIZERS := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
sanitize: $(VENV)/.tools
	$(call configure,$(BUILD)-sanitize,-DMOEFUSE_CUDA=OFF -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$(SANITIZERS)")
	cmake --build $(BUILD)-sanitize -j $(JOBS)
	ctest --test-dir $(BUILD)-sanitize --output-on-failure --no-tests=error

fuzz: command
	tests/fuzz/run $(BUILD)

clean:
	rm -rf $(BUILD) $(BUILD)-sanitize $(BUILD)-fuzz $(BUILD)-hosts

$(VENV)/.tools:
	.ci/install-packages g++ python3-dev python3-venv || echo "Going on with the compiler and the Python that are here."
	.ci/install-packages libfmt-dev libhwy-dev nlohmann-json3-dev libcli11-dev libgtest-dev \
	  || echo "Going on without them: CMake downloads the libraries that it cannot find."
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet 'pip>=25.1' 'cmake>=3.25,<4' ninja
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml $(VENV)/.tools
	$(VENV)/bin/python -m pip install --no-compile --group $*
	touch $@
