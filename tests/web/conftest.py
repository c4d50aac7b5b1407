"""ComfyUI's real frontend in headless Chromium."""

import sys
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from ultrastyle.miniature.networks import WEIGHTS_PATH
from ultrastyle.tests.servers import start_server
from ultrastyle.tests.web.browser import find_browser
from ultrastyle.tests.web.editor import Editor

# Installed by `make test`.
FRONTEND_ROOT = Path(sys.prefix, "frontend/comfyui_frontend_package/static")
BROWSER_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The miniature's weights occupy SDXL's filename, so that no example has a missing model."""
    home = tmp_path_factory.mktemp("home")
    with start_server(home, WEIGHTS_PATH, f"--front-end-root={FRONTEND_ROOT}") as server:
        yield server


@pytest.fixture(scope="module")
def browser(executor):
    """Playwright occupies this thread's event loop, which `executor` needs during its setup."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_browser(), args=BROWSER_ARGUMENTS)
        yield browser
        browser.close()


@pytest.fixture
def open_editor(browser, server):
    """Opens a window with no browser state. The test fails if any window logs an error."""
    editors = []

    def create_editor():
        editors.append(Editor(browser, server, use_vue=False))
        return editors[-1]

    yield create_editor
    for editor in editors:
        editor.page.close()
    errors = [error for editor in editors for error in editor.errors]
    assert not errors, "\n".join(errors)


@pytest.fixture(scope="module", params=[False, True], ids=["canvas", "vue"])
def shared_editor(browser, server, request):
    editor = Editor(browser, server, use_vue=request.param)
    yield editor
    editor.page.close()


@pytest.fixture
def editor(shared_editor):
    """A window per node renderer, shared within a module. The test fails if it logs an error."""
    yield shared_editor
    errors = shared_editor.pop_errors()
    assert not errors, "\n".join(errors)
