import html
import re
from html.parser import HTMLParser

from hypothesis import given
from hypothesis import strategies as st

from stallscope import Load, diagnose
from stallscope.report.render.prose import Prose
from support import stallscope

HOSTILE = "</script><img src=x onerror=alert(1)>[bold red]\x1b[2J"


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text, self.links = [], set(), "", []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}
        self.links += [value for name, value in attributes if name == "href"]

    def handle_data(self, data):
        self.text += data if self.lasttag != "script" else ""


@given(st.lists(st.sampled_from([*"`<>&\"' a-", "--b", "<b>", "&lt;", "See docs/causes.md#"])))
def test_a_sentence_gains_no_markup_but_that_of_its_code_and_flags(parts):
    text = "".join(parts)
    bare = re.sub(r'</?code>|<span class="word">|</span>', "", Prose()(text))
    assert not set(bare) & set("<>")
    assert html.unescape(bare).replace("`", "") == text.replace("`", "")


def test_a_servers_text_stays_text(mock, tmp_path):
    mock.models = [HOSTILE]
    diagnose(mock.url, Load(requests=1), out="run")
    page = Page(tmp_path / "run/report.html")
    assert HOSTILE.replace("\x1b", "\\x1b") in page.text
    assert "img" not in page.tags
    printed = stallscope("report", "run").stdout
    assert "[bold red]" in printed
    assert "\x1b" not in printed


def test_the_page_stands_alone_with_its_budget_and_timeline(mock, tmp_path):
    diagnosis = diagnose(mock.url, Load(requests=2), out="run")
    page = Page(tmp_path / "run/report.html")
    assert "src" not in page.attributes and all(link.startswith("#") for link in page.links)
    assert diagnosis.verdict in page.text
    largest = max(diagnosis.budget, key=lambda line: line.seconds)
    assert largest.phase + largest.state in page.text
    assert "Inter-chunk latency" in page.text
