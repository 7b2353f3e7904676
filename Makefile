PYTHON ?= python3
BIN := .venv/bin
LOWEST := build/lowest/bin

.PHONY: demo test test-lowest lock

demo: $(BIN)/opfit
	mkdir -p build
	$(BIN)/python -m opfit.demo build/demo.onnx
	$(BIN)/opfit check build/demo.onnx
	$(BIN)/opfit fit build/demo.onnx -t sima -o build/demo-sima

test: $(BIN)/opfit
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto

# The paths that every model takes. The other tests include opsets and kernels that these versions lack.
test-lowest: $(LOWEST)/opfit
	$(LOWEST)/pytest -q -n auto tests/cli tests/check/test_check.py tests/folder tests/legalize \
		tests/evaluation tests/quantize tests/handoff/test_vendors.py \
		-k "not (published_schemas or writes_examples or rounding_is_that_of_onnxruntime)"

$(LOWEST)/opfit: pyproject.toml requirements-lowest.txt
	$(PYTHON) -m venv build/lowest
	$(LOWEST)/pip install -q -r requirements-lowest.txt -e . hypothesis jsonschema pytest pytest-xdist
	touch $@

$(BIN)/opfit: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c requirements-dev.txt -e '.[dev]'
	touch $@

# Pins the newest versions that pyproject.toml allows.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install -q '.[dev]'
	build/lock/bin/pip freeze --exclude opfit > requirements-dev.txt
