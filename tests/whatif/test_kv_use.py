import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallscope.run.model import Attention, ModelShape, Weights
from stallscope.whatif.fitted.kv_use import Reading, fit_kv_use, kv_use_by_shape
from stallscope.whatif.jobs import KvUse

BLOCK = 16
BATCHES = [[20], [4000], [30] * 40, [300] * 9, [900, 1500, 2500], [60, 700], [150] * 20]


def shape(*windows, state_bytes=0):
    heads = {"heads": 8, "kv_heads": 2, "key_width": 64, "value_width": 64}
    return ModelShape(
        architecture="any",
        source="config",
        parameters=10**6,
        layers=len(windows),
        dense=Weights(),
        output=Weights(),
        attention=tuple(Attention(layers=1, window_tokens=one, **heads) for one in windows),
        state_bytes=state_bytes,
    )


def readings(use, batches=BATCHES, block=BLOCK):
    batches = [np.array(one, float) for one in batches]
    return [Reading(use.held(np.ceil(one / block) * block).sum(), one) for one in batches]


@given(
    st.floats(0.3, 0.95),
    st.floats(0.5, 5),
    st.sampled_from([128, 512, 1024]),
    st.floats(0, 900),
)
def test_windows_and_states_are_found_without_the_models_shape(token, windowed, window, fixed):
    use = KvUse(token, windowed, window + BLOCK, fixed)
    fitted, lengths = fit_kv_use(readings(use), None, BLOCK), np.array([200, 400, 3000])
    held = (fitted or KvUse(fixed=8)).held(lengths)
    assert held == pytest.approx(use.held(lengths), rel=0.05 if fitted else 0.35)


def test_one_length_is_enough_if_the_shape_has_the_window():
    use = KvUse(0.9, 4.5, 1024 + BLOCK, 40)
    fitted = fit_kv_use(readings(use, [[600] * n for n in range(1, 7)]), shape(None, 1024), BLOCK)
    assert fitted.held(np.array([100, 5000])) == pytest.approx(use.held(np.array([100, 5000])), 0.1)


def test_the_stated_size_stands_for_full_attention_and_for_a_gauge_that_fits_nothing():
    assert fit_kv_use(readings(KvUse()), None, BLOCK) is None
    within_a_block = readings(KvUse(), [[tokens] * 4 for tokens in range(20, 90, 10)], 128)
    assert fit_kv_use(within_a_block, None, 128) is None
    assert fit_kv_use(readings(KvUse(fixed=500)), shape(None), BLOCK) is None
    assert fit_kv_use(readings(KvUse(fixed=500)), shape(None, state_bytes=9), BLOCK)
    scattered = [Reading(used, np.array([300.0])) for used in (300, 900, 200, 1500, 400, 310)]
    assert fit_kv_use(scattered, None, BLOCK) is None


def test_without_a_gauge_the_layers_give_the_use():
    gemma = shape(*[1024] * 5, None)
    assert kv_use_by_shape(gemma, 0.5, BLOCK) == KvUse(0.5, 2.5, 1024 + BLOCK, 4)
    for other, share in ((gemma, 0), (None, 0.5), (shape(None), 1), (shape(4096), 1)):
        assert kv_use_by_shape(other, share, BLOCK) == KvUse(fixed=8)
