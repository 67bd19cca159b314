PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALLED := .venv/installed

.PHONY: install demo paper gpu test test-integration lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -d $(BIN) || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -e ".[dev]"
	touch $@

demo: install
	$(BIN)/python -m calfuse.example
	$(BIN)/python scripts/demo.py

paper: install
	$(BIN)/python scripts/paper.py $(ARGS)

gpu: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"
	mkdir -p results/gpu
	$(BIN)/python -m pytest -m "integration or not integration" -k "cuda or gpu or flash" --junit-xml results/gpu/tests.xml
	$(BIN)/python scripts/benchmark.py --json results/gpu/benchmark.json

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-integration: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m integration

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
