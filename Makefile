PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile
PINS := pyproject.toml constraints.txt

# The tests whose outcome depends on the kernels. They run again without ATen, and on a GPU.
KERNEL_TESTS := $(addprefix tests/,ops gradients jit programs optimiser transforms numpy_namespace)

.PHONY: setup demo test test-plain test-gpu conformance conformance-numpy conformance-torch lint bench test-image

setup: $(VENV)/.dev

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(PINS) | $(VENV)/pyvenv.cfg
	$(INSTALL) . scikit-learn
	touch $@

$(VENV)/.dev: $(PINS) | $(VENV)/pyvenv.cfg
	$(INSTALL) ".[dev,cluster]"
	touch $@

$(VENV)/.bench: $(PINS) | $(VENV)/pyvenv.cfg
	$(INSTALL) ".[bench,cluster,examples]"
	touch $@

$(VENV)/.conformance: $(PINS) | $(VENV)/pyvenv.cfg
	$(INSTALL) ".[conformance]"
	touch $@

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(PYTEST) $(ARGS)

test-plain: $(VENV)/.dev
	$(PYTEST) --kernels plain $(KERNEL_TESTS) tests/sdk tests/pytorch tests/ecosystem tests/examples \
		tests/test_doc_examples.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py --write $(ARGS)

test-image: $(VENV)/.dev
	PYTHON=$(BIN)/python bash docker/test-image.sh

# A GPU box often has CuPy and PyTorch built for its driver, so PYTHON is used as it is if it lacks nothing.
PLACE ?= gpu:0
GPU_IMPORTS := cupy, hypothesis, llvmlite, pytest_timeout, torch, xdist, tensorwire, tensorwire_server.serving
GPU_TESTS := $(KERNEL_TESTS) tests/gpu $(addprefix tests/sdk/test_,$(addsuffix .py,deferred_errors placement random transfer views))
SOURCE := PYTHONPATH=$(CURDIR)/client:$(CURDIR)/server:$(CURDIR)/shared

ifneq ($(filter test-gpu,$(MAKECMDGOALS)),)
GPU_READY := $(shell $(SOURCE) $(PYTHON) -c "import $(GPU_IMPORTS)" && echo yes)
endif
GPU_PYTHON := $(SOURCE) $(if $(GPU_READY),$(PYTHON),$(BIN)/python)

# The benchmarks run after a failed test too, since time on a card is scarce and they check their own results.
test-gpu: $(if $(GPU_READY),,$(VENV)/.gpu)
	$(GPU_PYTHON) -m pytest -q --place $(PLACE) --numprocesses auto --maxprocesses 8 $(GPU_TESTS) $(ARGS); tests=$$?; \
	$(GPU_PYTHON) benchmarks/run.py kernels --place $(PLACE) --repeats 5 --write && exit $$tests

$(VENV)/.gpu: $(PINS) | $(VENV)/pyvenv.cfg
	$(INSTALL) ".[cuda13,torch]" hypothesis pytest pytest-timeout pytest-xdist
	touch $@

# ARRAY_API_TESTS may name a checkout that exists already, with its submodule.
ARRAY_API_COMMIT := 55fcc60179efa2680ddd6cd926ddf17b83530e2b
ARRAY_API_CLONE := build/array-api-tests-$(ARRAY_API_COMMIT)
ARRAY_API_TESTS ?= $(ARRAY_API_CLONE)

$(ARRAY_API_CLONE):
	rm -rf $@.part
	git clone --quiet --no-checkout https://github.com/data-apis/array-api-tests $@.part
	git -C $@.part checkout --quiet $(ARRAY_API_COMMIT)
	git -C $@.part submodule update --quiet --init
	mv $@.part $@

conformance-torch: $(VENV)/.conformance
	$(BIN)/python tests/conformance/torch_samples.py
	$(BIN)/python tests/conformance/torch_samples.py --kernels plain
	$(BIN)/python -m pytest -q tests/conformance/real_models.py
	$(BIN)/python -m pytest -q tests/conformance/real_models.py --kernels plain

conformance-numpy: $(VENV)/.conformance
	$(BIN)/python tests/conformance/numpy_suite.py

conformance: conformance-numpy conformance-torch | $(ARRAY_API_TESTS)
	cd $(ARRAY_API_TESTS) && ARRAY_API_TESTS_MODULE=tensorwire ARRAY_API_TESTS_VERSION=2025.12 \
		$(BIN)/python -m pytest -q array_api_tests --derandomize --disable-deadline \
		--xfails-file $(CURDIR)/tests/conformance/array-api-failures.txt $(ARGS)
