PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lock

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

$(BIN)/opfit: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c requirements-dev.txt -e '.[dev]'
	touch $@

# Pins the newest versions that pyproject.toml allows.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install -q '.[dev]'
	build/lock/bin/pip freeze --exclude opfit > requirements-dev.txt
