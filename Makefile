PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: serve test test-slow test-clients fuzz lint

serve: .venv/installed
	$(BIN)/radixserve serve $(MODEL) $(ARGS)

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --hypothesis-profile ci $(ARGS)

test-slow: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt sentence-transformers
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow $(ARGS)

test-clients: .venv/installed .venv-clients/installed
	$(BIN)/pytest -m clients tests/clients $(ARGS)

fuzz: .venv/installed
	FUZZ_DRAWS=350 FUZZ_REQUESTS=500 $(BIN)/pytest --capture no tests/engine/test_mixed_load.py $(ARGS)

# mypy and import-linter don't follow the package-dir mapping, so they read the source through links.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/linked/radixserve
	ln -sfn ../../../engine ../../../handler ../../../kernels build/linked/radixserve/
	MYPYPATH=build/linked $(BIN)/mypy -p radixserve
	PYTHONPATH=build/linked $(BIN)/lint-imports --no-cache

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

.venv-clients/installed: tests/clients/requirements.txt
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet --requirement tests/clients/requirements.txt
	npm install --prefix .venv-clients --no-audit --no-fund --ignore-scripts @openai/codex @anthropic-ai/claude-code
	touch $@
