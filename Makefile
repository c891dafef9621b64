PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-hosts

demo: .venv/ready
	$(BIN)/cbctkit demo --out output/demo --overwrite

test: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-hosts: .venv/ready
	PYTHON=$(PYTHON) tests/hosts/build_environments
	OMP_NUM_THREADS=1 $(BIN)/pytest tests/hosts --numprocesses 2 --dist loadfile

.venv/ready: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements.txt --editable .
	touch $@
