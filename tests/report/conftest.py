import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright

OFFLINE = "--disable-gpu --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.delenv("TORCH_ACCY_TARGET", raising=False)


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("the page is tested in Chromium, which is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=OFFLINE.split())
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page from a file. It may raise no error and ask for nothing else."""
    page, file, events = browser.new_page(), tmp_path / "report.html", []
    page.on("pageerror", events.append)
    page.on("console", lambda message: events.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))

    def open_page(html):
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert events == []
