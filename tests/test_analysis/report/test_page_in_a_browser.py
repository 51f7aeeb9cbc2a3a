"""The report as its reader meets it."""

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


def test_the_first_screen_answers_in_under_200_words(address, page):
    page.goto(address)
    text = page.evaluate(WORDS_ON_SCREEN)
    wanted = ["Take ", "on validation", "it misses", "<b>melanoma", "false alarms", "with all 3", "cbmsweep export"]
    wanted += ["Sensitivity", "AUROC", "Commonest class", "Linear probe", "True concepts"]
    assert [words for words in wanted if words not in text] == []
    assert len(text.split()) < 200
    for part in ("table", "img"):
        box = page.locator(f".first-screen {part}").bounding_box()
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
    assert page.locator("h3:visible a", has_text="csv").first.get_attribute("href").endswith("by_concept.csv")


def test_it_fits_a_phone_and_prints_whole(address, page):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(address)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details:not([open])").count() == 0 < page.locator("details").count()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
