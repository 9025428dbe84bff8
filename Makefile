PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= $(VENV)-vllm
SGLANG ?= 1.0.1
VLLM ?= 0.36.0
BIN := $(VENV)/bin
PIP = $(@D)/bin/pip --disable-pip-version-check install --quiet --no-warn-conflicts
PYTEST = OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(<D)/bin/pytest -n 2
TORCH := torch==2.13.0
# An engine's version may be `latest`. That leaves no stamp, so each run asks for the newest.
PIN = $(filter-out ==latest,==$*)
STAMP = $(if $(PIN),touch $@)

TARGET := HuggingFaceTB/SmolLM2-360M-Instruct
DRAFT := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test lint test-core test-sglang test-vllm test-matrix

# A seventh of the default calibration text, to be quick.
demo: $(VENV)/.rdk
	$(BIN)/rdk build $(TARGET) --draft $(DRAFT) --tokens 3000 --out out/demo
	$(BIN)/rdk compare out/demo --limit 16 --max-new-tokens 48 --report out/demo.html

test: lint test-core test-sglang test-vllm

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

test-core: $(VENV)/.dev
	$(PYTEST) --ignore tests/sglang --ignore tests/vllm

test-sglang: $(VENV)/.sglang-$(SGLANG)
	$(PYTEST) tests/sglang -m "not matrix"

test-vllm: $(VLLM_VENV)/.vllm-$(VLLM)
	$(PYTEST) tests/vllm -m "not matrix"

# Every drafter with every head. SGLANG=0.5.23 runs any of these on that version.
test-matrix: $(VENV)/.sglang-$(SGLANG) $(VLLM_VENV)/.vllm-$(VLLM)
	$(PYTEST) tests/sglang
	OMP_NUM_THREADS=1 $(VLLM_VENV)/bin/pytest -n 2 tests/vllm

# With no GPU, take a CPU build of torch: from pip's own indexes, or else from PyTorch's.
CPU_TORCH = $(PIP) $(TORCH)+cpu 2>/dev/null \
	|| $(PIP) $(TORCH) --index-url https://download.pytorch.org/whl/cpu \
	|| echo "found no CPU build of torch: taking the usual one"

$(VENV)/.rdk: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	command -v nvidia-smi >/dev/null || $(CPU_TORCH)
	$(PIP) $(TORCH) --editable .
	touch $@

# The kernels' tests run in Triton's interpreter, which a CPU build of torch does not bring.
$(VENV)/.dev: $(VENV)/.rdk
	$(PIP) --editable '.[dev]'
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) --no-deps triton==3.9.0
	touch $@

# tests/support/standins takes the place of SGLang's compiled packages.
$(VENV)/.sglang-%: $(VENV)/.dev tests/requirements-sglang.txt
	$(PIP) --requirement tests/requirements-sglang.txt
	$(PIP) --no-deps --upgrade sglang$(PIN) compressed-tensors==0.18.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
	rm -f $(VENV)/.sglang-*
	$(STAMP)

# vLLM's requirements clash with SGLang's. Most of its files are never imported, so none is compiled.
$(VLLM_VENV)/.vllm-%: PIP += --no-compile
$(VLLM_VENV)/.vllm-%: pyproject.toml tests/requirements-vllm.txt
	$(PYTHON) -m venv $(VLLM_VENV)
ifeq ($(shell command -v nvidia-smi),)
	$(CPU_TORCH)
	$(PIP) $(TORCH) --editable . pytest pytest-xdist --requirement tests/requirements-vllm.txt
	$(PIP) --no-deps --upgrade vllm$(PIN) triton==3.9.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11
else
	$(PIP) --upgrade vllm$(PIN) --editable . pytest pytest-xdist
endif
	rm -f $(VLLM_VENV)/.vllm-*
	$(STAMP)
