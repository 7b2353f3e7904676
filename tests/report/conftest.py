"""A real headless Chromium, for the report."""

import shutil

import pytest

import opfit

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.set_default_timeout(10_000)
        yield page


@pytest.fixture
def show(tab, tmp_path):
    """Opens a result's report, or a page. The test fails on any message, error or request."""
    noise, paths = [], []
    listeners = {
        "console": lambda message: noise.append(message.text),
        "pageerror": lambda error: noise.append(error.stack),
        "request": lambda request: request.url.startswith("file:") or noise.append(request.url),
    }

    def open_report(result=None, path=None, width=1280, scheme="light"):
        paths.append(path or tmp_path / f"page-{len(paths)}.html")
        if result is not None:
            opfit.write_report(result, paths[-1])
        tab.set_viewport_size({"width": width, "height": 720})
        tab.emulate_media(color_scheme=scheme)
        tab.goto(paths[-1].resolve().as_uri())
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_report
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert noise == []
