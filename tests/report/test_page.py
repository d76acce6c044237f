"""The report says each thing once, and its page can be read in a real browser."""

import itertools
import math
import re
import shutil

import pytest
from selenium import webdriver
from torch import nn
from torch import randn as r

import hexport


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a_layer_with_a_name_that_is_long_enough_to_be_cut_off = nn.Linear(16, 16)

    def forward(self, x):
        return x + self.a_layer_with_a_name_that_is_long_enough_to_be_cut_off(x).relu() * 0.01


def test_a_reason_for_the_cpu_is_given_once():
    layers = [layer for _ in range(3) for layer in (nn.Linear(8, 8), nn.Tanh())]
    settings = {"buckets": [r(2, 8)], "padding": 0, "keep_on_cpu": ["aten.tanh"]}
    lowered = hexport.lower(nn.Sequential(*layers), r(1, 8), **settings)
    assert len(lowered.report.fallbacks) == 6
    assert len([line for line in str(lowered.report).splitlines() if line.startswith("CPU")]) == 1


def test_a_shared_context_is_counted_once():
    settings = {"buckets": [r(2, 256)], "padding": 0, "share_weights": True}
    report = hexport.lower(nn.Linear(256, 256), r(1, 256), **settings).report
    assert [part.shares_with for part in report.partitions] == [None, 0]
    assert "in the context of #0" in str(report)
    assert 256 * 256 <= report.traffic_bytes < 2**21


_CUT_OFF = """
return [...document.querySelectorAll('td, th, li, p, h2, .legend span, .plot text')].filter(x => {
    if (x.closest('thead') && !x.checkVisibility()) return false;  // Each cell has its heading.
    if (!x.textContent) return false;
    const box = x.getBoundingClientRect(), holder = x.closest('svg, .scrolls') || document.body;
    const edges = holder.getBoundingClientRect();
    const right = x.closest('.graph') ? edges.left + holder.scrollWidth : edges.right;
    const spills = !x.closest('svg') && x.scrollWidth > x.clientWidth + 1;
    return spills || box.left < edges.left - 1 || box.right > right + 1;
}).map(x => x.textContent)
"""


@pytest.mark.slow
def test_a_thousand_operators_in_a_browser(tmp_path):
    model, data = nn.Sequential(*(Block() for _ in range(250))), [r(1, 16) for _ in range(8)]
    mix = {"overrides": {"3": "fp16", "9": "16a16w", "20": "16a8w"}, "keep_on_cpu": ["100"]}
    lowered = hexport.lower(
        model, data[0], precision="8a8w", calibration=data, min_sqnr=None, **mix
    )
    page = tmp_path / "report.html"
    page.write_text(lowered.report.html(hexport.compare(model[:3], data[0])), "utf-8")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-background-networking"):
        options.add_argument(flag)
    driver = shutil.which("chromedriver")  # Else Selenium would download one.
    assert driver, "Install chromium-driver."
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.get(page.as_uri())
        for width in (360, 1600):
            screen = {"width": width, "height": 2400, "deviceScaleFactor": 1, "mobile": False}
            browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
            browser.save_screenshot(tmp_path / f"{width}.png")
            assert browser.execute_script("return document.documentElement.scrollWidth") <= width
            assert not browser.execute_script(_CUT_OFF)
        assert len(browser.find_elements("css selector", ".graph li")) >= 1000
        keys = browser.find_elements("css selector", ".legend i")
        colours = [
            re.findall(r"\d+", key.value_of_css_property("background-color")) for key in keys
        ]
        assert len(colours) >= 5
        for first, second in itertools.combinations(colours, 2):
            assert math.dist(list(map(int, first)), list(map(int, second))) > 60
