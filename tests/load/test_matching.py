import json

from hypothesis import given
from hypothesis import strategies as st

from stallscope import Load, bench
from stallscope.load.datasets.entries import Entry
from stallscope.load.matching import compare_prompts, have_text_in_common
from stallscope.load.words import Words
from stallscope.run.reader import read_run
from stallscope.run.tables import PromptMatch

RULES = Words().text(100, "rules")


def compared(*texts):
    return compare_prompts([Entry(turns=(text,)) for text in texts])


@given(st.lists(st.text("ab \n", min_size=1, max_size=200), min_size=2, max_size=5))
def test_what_matches_and_what_recurs_are_parts_of_the_prompt(texts):
    for match in compared(*texts):
        text, same = texts[match.ordinal], match.matching_chars
        earlier = texts[: match.ordinal]
        assert same + match.repeated_chars <= match.chars == len(text)
        assert any(other.startswith(text[:same]) for other in earlier)
        assert same == len(text) or not any(o.startswith(text[: same + 1]) for o in earlier)


def test_shared_text_is_found_behind_a_time():
    (match,) = compared(f"At 10:01 {RULES}", f"At 10:27 {RULES}")
    assert (match.matching_chars, match.repeated_chars) == (6, len(RULES))


def test_unrelated_prompts_have_nothing_in_common():
    assert not have_text_in_common(compared(*(Words().text(300, key) for key in "abcdef")))


def test_whole_bodies_are_compared_by_their_text():
    def body(question):
        parts = [{"type": "text", "text": question}, {"type": "image_url"}]
        return Entry(body={"messages": [{"content": RULES}, {"content": None}, {"content": parts}]})

    assert compare_prompts([body("why"), body("how")])[0].matching_chars == len(RULES)


def test_the_run_keeps_lengths_and_no_text(mock, tmp_path):
    rows = [json.dumps({"prompt": f"{number} {RULES}"}) for number in range(3)]
    (tmp_path / "d.jsonl").write_text("\n".join(rows))
    bench(mock.url, Load(dataset="d.jsonl", output_tokens=2, requests=3), out="run", html=False)
    assert [row.matching_chars for row in read_run(tmp_path / "run").rows(PromptMatch)] == [0, 0]
    assert not any(RULES[:20].encode() in file.read_bytes() for file in tmp_path.glob("run/*"))
