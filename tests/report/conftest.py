import pytest

from stallscope import analyse
from support import unpack


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails if the page raises, breaks its policy, or asks for more."""
    context, trouble = browser.new_context(viewport={"width": 1280, "height": 720}), []
    context.on("weberror", lambda error: trouble.append(error.error))
    context.on("console", lambda message: trouble.append(message.text))

    def opened(file):
        page, address = context.new_page(), file.absolute().as_uri()
        page.on("request", lambda request: request.url == address or trouble.append(request.url))
        page.goto(address)
        return page

    yield opened
    context.close()
    assert not trouble


@pytest.fixture
def recorded(visit, tmp_path):
    """The result of a recording, and its page in the browser."""

    def opened(name, inner=""):
        run = unpack(name, tmp_path) / inner
        return analyse(run), visit(run / "report.html")

    return opened
