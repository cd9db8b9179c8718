"""Plot labels: truncation, and their layout in a browser."""

import shutil
from functools import partial
from xml.etree import ElementTree

import mlflow
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright
from processes import skip_unless_available
from samples import train_model
from sklearn.linear_model import LogisticRegression, Ridge

from voting_mlflow.formatting import format_number, format_text_table
from voting_mlflow.report.canvas import draw_bar_chart, render_svgs
from voting_mlflow.report.labels import estimate_text_width, truncate_labels

SIMILAR_NAMES = [f"MONTHLY_WWW_DOWNLOAD_{part}_MEGABYTES_OVER_THE_WHOLE_YEAR" for part in ("MAX", "MIN", "MEAN")]
CHINESE_NAMES = [
    f"中华人民共和国北京市海淀区{part}街道办事处第一社区居民委员会" for part in "东西南北上下左右前后内外大小新旧高低"
]
# Returns the bounding boxes of the SVG element and of each text element.
BOUNDING_BOX_SCRIPT = """() => [...document.querySelectorAll('svg, text')].map(node => {
    const box = node.getBoundingClientRect();
    return [node.closest('[id*=tick]')?.id.split('_')[0], node.textContent, box.left, box.top, box.right, box.bottom];
})"""


@given(st.lists(st.text("Wi \n中", max_size=40), max_size=12), st.integers(6, 20))
def test_truncate_labels_returns_distinct_labels_within_width(names, width):
    labels = truncate_labels(names, width)
    assert len(set(labels)) == len(names)
    assert all(estimate_text_width(label) <= width + 1e-9 for label in labels)


def test_bar_chart_labels_keep_distinguishing_substring():
    svg = render_svgs(
        {
            "bars": partial(
                draw_bar_chart, values=dict.fromkeys(SIMILAR_NAMES + CHINESE_NAMES[:2], 1.0), label_parts=["size"]
            )
        }
    )["bars"]
    texts = list(ElementTree.fromstring(svg).itertext())
    assert [sum(part in text for text in texts) for part in ("MAX", "MIN", "MEAN", "东", "西")] == [1] * 5


def test_text_table_aligns_wide_characters_and_numbers_avoid_exponents():
    assert format_text_table([{"name": "北京", "drifted": False}]).splitlines() == ["name  drifted", "北京  no"]
    assert [format_number(value) for value in (10050.0, 9999.7, 999.97)] == ["10,050", "10,000", "1,000"]


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [0, 2, 18])
def test_plot_labels_are_distinct_and_inside_image_in_browser(store, class_count):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(700, 3)) * [1, 1e9, 1e-6], columns=SIMILAR_NAMES)
    table[CHINESE_NAMES[0]] = np.array(CHINESE_NAMES[:6])[town := rng.integers(6, size=700)]
    table[CHINESE_NAMES[1]] = pd.Timestamp("2020-01-01") + pd.to_timedelta(day := rng.integers(999, size=700), unit="D")
    signal = (table[SIMILAR_NAMES] / [1, 1e9, 1e-6]).sum(axis=1) + town + day / 300 + rng.normal(size=700)
    table["W" * 90] = (
        np.array(CHINESE_NAMES)[pd.qcut(signal, class_count, labels=False)] if class_count else signal * 1e7
    )
    members = [
        (name, LogisticRegression(alpha=10**index) if class_count else Ridge(9**index))
        for index, name in enumerate(SIMILAR_NAMES)
    ]
    result = train_model(table, "W" * 90, members, weights=[1, 1, 0], model_name="m")
    chromium = skip_unless_available(shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"]).new_page()
        plots = store.list_artifacts(result.run_id, "plots")
        assert len(plots) >= 10
        for plot in plots:
            page.set_content(mlflow.artifacts.load_text(f"runs:/{result.run_id}/{plot.path}"))
            (_, _, *image_box), *texts = page.evaluate(BOUNDING_BOX_SCRIPT)
            for _, text, *box in texts:
                assert min(np.subtract(box, image_box) * [1, 1, -1, -1]) >= -0.5, (plot.path, text)
            ticks = [(axis, text) for axis, text, *_ in texts if axis]
            assert len(set(ticks)) == len(ticks), plot.path
        page.set_viewport_size({"width": 320, "height": 600})
        page.set_content(mlflow.artifacts.load_text(f"runs:/{result.run_id}/report.html"))
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
