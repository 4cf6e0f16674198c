# The versions that the tests are run against. Any torch from 2.11 on works: make test TORCH=torch
TORCH ?= torch==2.13.0 "triton==3.7.1; sys_platform == 'linux'"
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test compile soak fuzz lint

demo: .venv/.installed
	$(BIN)/diptych generate "a red circle left of a blue triangle" --seed 7 -o demo.png

# The tests start many processes, so their code is compiled once. glibc keeps freed memory, which saves page faults.
test: export MALLOC_ARENA_MAX = 1
test: export MALLOC_MMAP_MAX_ = 0
test: export MALLOC_TRIM_THRESHOLD_ = 1073741824
test: .venv/.installed-dev
	$(BIN)/python -m compileall -q src tests/helpers
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -ra -n 2 --dist loadfile -m "not compiles"

compile: .venv/.installed-dev
	$(BIN)/pytest -q -n 2 -m compiles tests/unit/test_kernels.py

soak: .venv/.installed-dev
	$(BIN)/python tests/helpers/soak.py

fuzz: .venv/.installed-dev
	$(BIN)/python tests/helpers/fuzz.py 60

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH) -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
