PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

# torch goes first and alone: asked for by its exact version, pip may find a CPU build.
.venv/.ready: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt "$$(grep '^torch==' constraints.txt)"
	$(BIN)/pip install -q -c constraints.txt -e '.[train,dev]'
	touch $@

demo: .venv/.ready
	$(BIN)/mw plan --model llama-3-70b --flow ppo --device h100 --gpus 128
	$(BIN)/mw run examples/quickstart.yaml
	$(BIN)/mw report

test: .venv/.ready
	$(BIN)/pytest -n 2

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
