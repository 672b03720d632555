# Every target sets up .venv by itself.
PYTHON ?= python3
BOARD ?= ulx3s-25f
BIN := .venv/bin
PACKAGES := boards planner hw model

.PHONY: demo test test-manual test-heavy lint bench example
.PRECIOUS: .venv/installed-%

demo: .venv/installed
	$(BIN)/convloom plan --board $(BOARD)
	$(BIN)/convloom sim --board $(BOARD)
	$(BIN)/convloom verilog --board $(BOARD) -o build/demo

test: .venv/installed-test
	$(BIN)/pytest -n 2 --dist worksteal

# Most of its time goes to building the example's bitstream.
test-manual: .venv/installed-test
	$(BIN)/pytest -m manual sim_tests/system/test_manual.py

# LiteX's simulator also needs gcc-riscv64-unknown-elf, libevent-dev and libjson-c-dev.
test-heavy: .venv/installed-test .venv/installed-gowin .venv/installed-litex
	$(BIN)/pytest -m heavy -n 2 --dist worksteal

# mypy cannot follow setuptools' map from folders to packages, so it gets the installed layout as links.
lint: .venv/installed-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	rm -rf build/src
	mkdir -p build/src/convloom
	ln -s $(addprefix ../../../,$(wildcard convloom/*) $(PACKAGES)) build/src/convloom
	cd build/src && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p convloom
	cd build/src && ../../$(BIN)/lint-imports --no-cache ../../pyproject.toml

bench: .venv/installed-bench
	$(BIN)/python benchmarks/large_models.py
	$(BIN)/python benchmarks/mlperf.py

# Trains the built-in example again.
example: .venv/installed-example
	$(BIN)/python scripts/make_example.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

# The demo needs no extra, so it runs where tflite-micro has no build.
.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	touch .venv/installed $@
