PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DESCRIPTORS := paramreg/proto/descriptors.binpb
STUB := paramreg/model/operators.pyi
PROTOC = $(BIN)/python -m grpc_tools.protoc -Iprotos $(sort $(wildcard protos/*.proto protos/*/*/*.proto))

.PHONY: demo torch test lint peers protos docs ties bench clean

# Its products are too small to gain from threads, which stall on a busy machine.
demo: $(VENV)/has-examples
	OMP_NUM_THREADS=1 $(BIN)/python examples/siamese.py

# PyTorch is large, so the tests leave out what needs it until this has installed it.
torch: $(VENV)/has-test-torch

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n 2 $(ARGS)

lint: $(VENV)/has-test $(VENV)/has-test-torch $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python tools/operator_stub.py $(VENV)/operators.pyi
	@cmp $(VENV)/operators.pyi $(STUB) || { echo "Run 'make docs'."; exit 1; }
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(PROTOC) --descriptor_set_out=$(VENV)/descriptors.binpb
	@cmp $(VENV)/descriptors.binpb $(DESCRIPTORS) || { echo "Run 'make protos'."; exit 1; }

peers:
	.ci/peers $(ARGS)

protos: $(VENV)/has-lint
	$(PROTOC) --descriptor_set_out=$(DESCRIPTORS)

docs: $(VENV)/has-test
	$(BIN)/python docs/generate_operators.py docs/operators.md
	$(BIN)/python tools/operator_stub.py $(STUB)

# Builds every model class of transformers, which takes about ten minutes.
ties: $(VENV)/has-test-torch
	$(BIN)/python tools/transformers_ties.py paramreg/checkpoints/architectures.json $(ARGS)

bench: $(VENV)/has-test $(VENV)/has-test-torch
	$(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) build dist out *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each target installs only the extra that it needs.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(BIN)/python -m compileall -q paramreg
	@touch $@
