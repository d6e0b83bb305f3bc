import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.run.quantities import parse_number

LOCALES = [(",", "."), (".", ","), (" ", ","), ("\u202f", ","), ("'", "."), ("_", "."), ("", ",")]


@given(st.integers(0, 10**12), st.sampled_from(LOCALES))
def test_a_number_is_read_in_any_locale(hundredths, locale):
    text = f"{hundredths / 100:,.2f}".translate({ord(","): locale[0], ord("."): locale[1]})
    assert parse_number(text) == {locale[1]: hundredths / 100}


def test_an_ambiguous_number_has_both_values():
    assert parse_number("1,024") == {".": 1024, ",": 1.024}


@pytest.mark.parametrize("text", ["", "nan", "1,2,3", "31.05.2024", "1e999", "12 34"])
def test_other_text_is_no_number(text):
    assert parse_number(text) == {}
