ENV := $(CURDIR)/.conda
PYTHON := "$(ENV)/bin/python"
# With PYTHON=... on the command line, .conda is not built.
PYTHON_ENV := $(if $(filter file,$(origin PYTHON)),env)
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))) $(MAMBA_EXE) $(CONDA_EXE))
BUILD ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),cuda,cpu)
# conda-forge has no Detectron2 for the Python of .python-version yet, so the solver chooses.
PACKAGES := "python>=3.12" "detectron2=0.6=$(BUILD)*" lxml msgspec pip timm huggingface_hub safetensors \
	"py-opencv=*=headless*" jinja2 matplotlib-base rich typer \
	hypothesis mypy onnx "onnxruntime=*=*cpu*" pytest pytest-xdist ruff scikit-learn selenium
# conda-forge's builds of these would make the solver choose an older torch.
WHEELS := av imagecodecs tifffile

.PHONY: demo test lint benchmark gpu-check env

demo: env  # DATA=directory trains on a dataset; STEPS=n sets the iteration count
	$(PYTHON) -m projects.demo $(if $(DATA),--data "$(DATA)") $(if $(STEPS),--steps $(STEPS))

test: $(PYTHON_ENV)  # ARGS is passed to pytest
	$(PYTHON) -m pytest -q $(ARGS)

lint: $(PYTHON_ENV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

benchmark: env
	$(PYTHON) -m projects.benchmarks.speed $(ARGS)

# With PYTHON=... it needs neither conda nor a network. Without a GPU it runs at a small size.
gpu-check: $(PYTHON_ENV)
	$(PYTHON) -m projects.gpu_check $(if $(DATA),--data "$(DATA)") $(ARGS)

env: .conda/.ready

.conda/.ready: Makefile pyproject.toml
	@test -n "$(CONDA)" || { echo "Detectron2 comes from conda-forge, and no conda was found." \
		"Install Miniforge (https://github.com/conda-forge/miniforge), then run make again." >&2; exit 1; }
	"$(CONDA)" $(if $(wildcard .conda/conda-meta),install,create) --yes --quiet --prefix "$(ENV)" \
		--override-channels --channel conda-forge $(PACKAGES)
	$(PYTHON) -m pip install --quiet --no-deps $(WHEELS)
	$(PYTHON) -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
