PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
# The browser tests run on the newest frontend. `serve` keeps the one that ComfyUI requires.
FRONTEND_VERSION := 1.62.6
FRONTEND := .venv/frontend/comfyui_frontend_package-$(FRONTEND_VERSION).dist-info

.PHONY: demo test lint docs setup browser

demo: setup
	$(BIN)/ultrastyle demo $(if $(CHECKPOINT),--checkpoint "$(CHECKPOINT)") $(OPTIONS)

# Two single-threaded workers. The thresholds stop glibc from mapping every large tensor anew.
test: setup browser $(FRONTEND)
	OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=1073741824 MALLOC_TRIM_THRESHOLD_=1073741824 \
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup

# mypy names a package after its directory, which can have any name. Both tools run outside the
# root, where nodes/ would shadow ComfyUI's nodes.py.
lint: .venv/pack node_modules/.package-lock.json
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	npx eslint --max-warnings=0 web eslint.config.js
	mkdir -p .venv/typed && ln -sfn ../.. .venv/typed/ultrastyle
	cd .venv/typed && ../bin/lint-imports --no-cache ../../pyproject.toml
	cd .venv/typed && ../bin/mypy --config-file ../../pyproject.toml --package ultrastyle

docs: setup
	cd .venv && bin/python -m ultrastyle.cli.help_pages

browser: .venv/pack
	$(BIN)/python tests/web/browser.py

# Runs every time, because COMFYUI_PATH may change. The templates and embedded docs are large and
# unused, and ComfyUI 0.3.75 does not list requests.
setup: .venv/pack
	comfyui="$$($(BIN)/ultrastyle host)" && \
	grep -v -e workflow-templates -e embedded-docs "$$comfyui/requirements.txt" > .venv/comfyui.txt
	$(INSTALL) -r .venv/comfyui.txt requests

.venv/pack: .python-version pyproject.toml requirements.txt constraints.txt
	@echo "Installing into .venv. The first time, torch is a download of several GB."
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable ".[dev]"
	touch $@

$(FRONTEND): | .venv/pack
	$(INSTALL) --upgrade --target=.venv/frontend comfyui-frontend-package==$(FRONTEND_VERSION)

node_modules/.package-lock.json: package-lock.json
	npm ci --no-audit --no-fund
