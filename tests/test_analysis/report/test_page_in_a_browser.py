"""The report as its reader meets it."""

import re
import shutil
from pathlib import Path

import pytest

from analysis.report import command as report

from support import screening, sweep_here

WORDS_ON_SCREEN = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), range = new Range();
  let text = "";
  while (walker.nextNode()) {
    range.selectNode(walker.currentNode);
    const box = range.getBoundingClientRect();
    const isShown = walker.currentNode.parentElement.checkVisibility() && box.height && box.top < innerHeight;
    if (isShown) text += ` ${walker.currentNode.data}`;
  }
  return text.trim().split(/\\s+/).join(" ");
}"""


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    screening().to_csv(folder / "t.csv", index=False)
    keys = {"data.ignore": "site", "data.subgroups": "site", "train.epochs": 8, "train.lr": 0.02, "eval.metrics": ""}
    sweep_here("custom", folder / "out", "quick", data=folder / "t.csv", pinned=keys, seeds=2, samples=1)
    assert report.main([str(folder / "out")]) == 0
    return (folder / "out/report/index.html").as_uri()


def test_the_first_screen_is_the_comparison(address, page):
    page.goto(address)
    text = page.evaluate(WORDS_ON_SCREEN)
    wanted = ["Data: your own data", "Encoder:", "Budget:", "the runner-up", "Selection score", "Sensitivity", "AUROC"]
    wanted += ["cbm", "matryoshka", "minimal", "evidence", "probe", "Commonest class", "Linear probe", "True concepts"]
    wanted += ["After 3 answers", "it misses", "<b>melanoma", "false alarms"]
    assert [words for words in wanted if words not in text] == []
    box = page.locator(".first-screen table").bounding_box()
    assert box["y"] + box["height"] < 800
    assert box["x"] + box["width"] < 1280
    assert len(page.inner_text("body").split()) < 2500
    assert "Theorem 1" not in page.content()


def test_a_long_table_unfolds_sorts_and_filters_by_keyboard(address, page):
    page.goto(address)
    table = page.get_by_role("region", name="Results by concept", include_hidden=True)
    assert not table.is_visible()
    page.get_by_role("navigation", name="Contents").get_by_role("link", name="Concepts").press("Enter")

    def column(place):
        return table.locator(f"tbody tr:visible td:nth-child({place})").all_inner_texts()

    for is_falling in (False, True):
        table.get_by_role("button", name="Balanced score").press("Enter")
        scores = [float(text.split()[0]) for text in column(5)]
        assert len(scores) == 15
        assert scores == sorted(scores, reverse=is_falling)
    page.get_by_role("searchbox").press_sequentially("COIN")
    assert column(2) == ["coin"] * 5
    assert page.locator("output:visible").inner_text() == "5 of 15 rows"

    page.emulate_media(media="print")
    assert page.get_by_role("searchbox").input_value() == "COIN"
    assert page.locator("output:visible").inner_text() == "5 of 15 rows"


def test_sent_alone_it_still_gives_its_files(address, page, tmp_path):
    original = Path(address.removeprefix("file://"))
    page.goto(Path(shutil.copy(original, tmp_path)).as_uri())
    assert page.locator("a:not([href^='#']):not([href^='data:'])").count() == 0
    page.get_by_role("link", name="Training").click()
    with page.expect_download() as download:
        page.locator("h3:visible a", has_text="csv").click()
    assert Path(download.value.path()).read_bytes() == (original.parent / "custom/figures/training.csv").read_bytes()


def test_a_run_id_can_be_copied_and_back_finds_the_place(address, page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(address)
    cell = page.locator(".first-screen td[data-runs]").first
    cell.click()
    page.locator("#run-ids button").last.click()
    assert page.evaluate("navigator.clipboard.readText()") == cell.get_attribute("data-runs").split()[-1]

    page.keyboard.press("Escape")
    for title in ("Models", "Corrections"):
        page.locator("summary", has_text=title).click()
    page.mouse.wheel(0, 900)
    page.wait_for_timeout(300)
    place = page.evaluate("scrollY")
    page.goto("data:text/html,elsewhere")
    page.go_back()
    page.wait_for_function(f"Math.abs(scrollY - {place}) < 5")
    assert page.locator("details[open]").count() == 2


def test_on_a_phone_panels_stack_and_the_first_column_stays(address, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.emulate_media(color_scheme="dark")
    page.goto(address)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details:not([open])").count() == 0 < page.locator("details").count()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 28)"
    plot = page.get_by_alt_text("Training and validation curves").bounding_box()
    assert plot["height"] > plot["width"] > 340
    page.locator(".first-screen .scroll").evaluate("region => region.scrollLeft = 300")
    assert page.locator(".first-screen td").first.bounding_box()["x"] == pytest.approx(14, abs=1)


def test_it_prints_in_under_15_pages(address, page):
    page.goto(address)
    assert 5 < len(re.findall(rb"/Type /Page\b", page.pdf(format="A4"))) < 15
