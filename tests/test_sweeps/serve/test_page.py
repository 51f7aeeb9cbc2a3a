"""The page in a real browser, with real clicks and keys."""

import base64
import shutil
from contextlib import contextmanager

import pandas as pd
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from serving import ODD, serving
from support import blobs, wait_for


@pytest.fixture
def pile(photos, tmp_path):
    """The arguments of `serve` for twelve photos."""
    (tmp_path / "images").mkdir()
    for number in range(12):
        shutil.copy(photos / f"images/photo {number}.jpg", tmp_path / "images")
    return photos / "model", "--data", tmp_path / "images", "--labels", tmp_path / "labels.csv"


def slow_down(page, milliseconds):
    conditions = {"offline": False, "latency": milliseconds, "downloadThroughput": -1, "uploadThroughput": -1}
    session = page.context.new_cdp_session(page)
    session.send("Network.enable")
    session.send("Network.emulateNetworkConditions", conditions)


def start(page, address, name):
    page.goto(address)
    expect(page.get_by_label("Your name")).to_be_focused()
    page.keyboard.type(name)
    page.keyboard.press("Enter")
    return ready(page)


def ready(page):
    """Wait until the page takes answers, and return the sample's name."""
    expect(page.locator("#case:not([inert]), #end").filter(visible=True)).to_have_count(1)
    expect(page.locator("[aria-disabled]")).to_have_count(0)
    return page.locator("#sample-name").inner_text()


def saved(page):
    expect(page.get_by_role("status")).to_have_text("All saved", timeout=20_000)


def concept(page, text):
    return page.locator("#concept-list").get_by_role("group", name=text)


@contextmanager
def second_window(browser):
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        yield context.new_page()


def test_two_people_on_a_slow_link_lose_nothing_through_a_reload_and_a_kill(pile, page, browser, tmp_path):
    given = []

    def by_mouse(name):
        page.locator("#class-list").get_by_role("button", name="class 3").click()  # The same class every time.
        concept(page, ODD).get_by_role("button", name="probably yes").click()
        given.append([name, "mouse", "class 3", "probably yes"])

    def by_keys(name):
        other.keyboard.press("k")
        other.keyboard.type("onerror\n")
        ready(other)
        other.keyboard.press("n")
        other.keyboard.press("k")
        other.keyboard.press("Control+a")
        other.keyboard.press("Backspace")
        other.keyboard.press("Escape")
        other.keyboard.press("/")
        other.keyboard.type("wren\n" if len(given) > 2 else "wren\n\n")
        given.append([name, "keys", "wren", "no"])

    def one_round():
        by_mouse(ready(page))
        page.get_by_role("button", name="Next").click()
        by_keys(ready(other))
        other.keyboard.press("ArrowRight")

    with second_window(browser) as other:
        for window in (page, other):
            slow_down(window, 120)
        page.on("dialog", lambda dialog: dialog.accept())
        with serving(*pile, "--overlap", 0) as address:
            start(page, address, "mouse")
            start(other, address, "keys")
            one_round()
            one_round()
            place = ready(page)
            page.reload()
            assert ready(page) == place
            ready(other)

        by_mouse(place)
        expect(page.get_by_role("status")).to_contain_text("2 not saved")
        expect(page.locator("#case [aria-pressed=true]")).to_have_count(0)
        page.goto("about:blank")
        with serving(*pile, "--overlap", 0, port=address.rpartition(":")[2]):
            page.goto(address)
            assert ready(page) == place
            expect(concept(page, ODD).get_by_role("button", pressed=True)).to_have_text("probably yes")
            page.get_by_role("button", name="Next").click()
            by_keys(ready(other))
            other.keyboard.press("ArrowRight")
            for _ in range(3):
                one_round()
            expect(other.locator("#end")).to_contain_text("12 of 12 labelled, 6 by you.")
            wait_for(lambda: pd.read_csv(tmp_path / "labels.csv").notna().all(axis=1).sum() == 12)

    table = pd.read_csv(tmp_path / "labels.csv")
    assert table.columns.tolist() == ["image", "rater", "label", f"concept:{ODD}"]
    assert sorted(table.assign(image=table.image.str.removeprefix("images/")).to_numpy().tolist()) == sorted(given)


def test_no_click_or_key_lands_on_what_has_not_been_read(pile, page):
    pressed = page.locator("#case [aria-pressed=true]")
    with serving(*pile, "--blind") as address:
        first = start(page, address, "one")
        expect(page.locator("#likeliest > *")).to_have_count(0)
        yes = page.locator("#question").get_by_role("button", name="yes", exact=True).bounding_box()
        page.mouse.dblclick(yes["x"] + 5, yes["y"] + 5, delay=60)
        saved(page)
        expect(pressed).to_have_count(1)

        ready(page)
        for _ in range(3):  # A key that is held down.
            page.keyboard.down("n")
            saved(page)
            ready(page)
        page.keyboard.up("n")
        expect(pressed).to_have_count(2)

        slow_down(page, 400)
        page.keyboard.press("ArrowRight")
        page.mouse.click(yes["x"] + 5, yes["y"] + 5)
        page.keyboard.press("y")
        assert ready(page) != first
        slow_down(page, 0)
        expect(pressed).to_have_count(0)
        page.keyboard.press("u")
        expect(page.locator("#sample-name")).to_have_text(first)
        expect(pressed).to_have_text(["yes"])

        page.locator("#class-list").get_by_role("button", name="class 2").click()
        ready(page)
        expect(page.locator("#likeliest > *")).to_have_count(5)
        ready(page)
        page.keyboard.press("2")
        second_likeliest = page.locator("#likeliest button").nth(1).get_attribute("data-value")
        page.get_by_role("button", name="My answers").click()
        expect(page.get_by_role("row").last.get_by_role("cell")).to_have_text([first, second_likeliest, "1"])


def violations(page):
    results = Axe().run(page).response["violations"]
    return [(violation["id"], violation["nodes"][0]["html"]) for violation in results]


def test_the_page_fits_a_phone_keeps_the_photo_in_view_and_passes_axe(pile, page):
    with serving(*pile) as address:
        page.goto(address)
        expect(page.get_by_label("Your name")).to_be_focused()
        assert violations(page) == []
        start(page, address, "one")
        page.keyboard.press("y")
        page.keyboard.press("1")
        saved(page)
        for width, scheme in ((1280, "light"), (1280, "dark"), (390, "light"), (390, "dark")):
            page.set_viewport_size({"width": width, "height": 760})
            page.emulate_media(color_scheme=scheme)
            ready(page)
            page.locator("#concept-list .concept").last.scroll_into_view_if_needed()
            expect(page.get_by_role("img")).to_be_in_viewport(ratio=0.99)
            expect(page.locator("#likeliest")).to_be_in_viewport(ratio=0.99)
            assert page.evaluate("document.documentElement.scrollWidth") == width
            assert violations(page) == []
        whole = page.get_by_role("img").bounding_box()["width"]
        page.get_by_role("img").click()
        assert page.get_by_role("img").bounding_box()["width"] > 2 * whole
        page.get_by_role("button", name="My answers").click()
        expect(page.get_by_role("dialog")).to_be_visible()
        assert violations(page) == []


GIVE_A_FILE = """([kind, name, content]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(content), (letter) => letter.charCodeAt(0))], name));
  const options = {bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files};
  document.body.dispatchEvent(kind === "drop" ? new DragEvent(kind, options) : new ClipboardEvent(kind, options));
}"""


def test_a_visitors_file_is_theirs_alone_and_a_damaged_one_leaves_the_case(photos, page, browser, tmp_path):
    content = base64.b64encode((photos / "images/photo 0.jpg").read_bytes()).decode()
    with serving(photos / "model") as address, second_window(browser) as other:
        page.goto(address)
        with page.expect_file_chooser() as chooser:
            page.get_by_label("choose a file").click()
        assert violations(page) == []
        chooser.value.set_files(photos / "images/photo 0.jpg")
        assert ready(page) == "photo 0.jpg"
        chances = page.locator("#likeliest").inner_text()
        page.keyboard.press("n")
        expect(page.locator("#likeliest")).not_to_have_text(chances, use_inner_text=True)

        page.evaluate(GIVE_A_FILE, ["drop", "broken.jpg", "bm8gaW1hZ2U="])
        expect(page.get_by_role("alert")).to_have_text("broken.jpg: it is no image of a known format")
        (tmp_path / "large.jpg").write_bytes(bytes(51 * 2**20))
        page.locator("input[type=file]").set_input_files(tmp_path / "large.jpg")
        expect(page.get_by_role("alert")).to_have_text("large.jpg is over the limit of 50 MB.")
        expect(page.locator("#concept-list [aria-pressed=true]")).to_have_count(1)

        other.goto(address)
        expect(other.get_by_label("choose a file")).to_be_visible()
        other.evaluate(GIVE_A_FILE, ["paste", ODD, content])
        assert ready(other) == ODD
        expect(other.locator("#likeliest")).to_have_text(chances, use_inner_text=True)


def test_a_row_is_typed_into_a_form(rows_folder, rows_model, page):
    row = blobs().filter(like="feature:").to_numpy()[0]
    with serving(rows_folder) as address:
        page.goto(address)
        page.get_by_label("0", exact=True).click()
        assert violations(page) == []
        for value in row:
            page.keyboard.type(str(value))
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator("#guess h2")).to_contain_text(rows_model.predict(row).label)
        assert violations(page) == []
