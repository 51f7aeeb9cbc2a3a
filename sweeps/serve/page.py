"""The correction page, as Gradio blocks."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gradio as gr

from cbmcore.config.errors import UserError, some
from cbmcore.data.words import NUMBER
from cbmcore.exporting.cases import read_cases
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import Sample
from sweeps.serve.pile import LabellingQueue
from sweeps.serve.visit import Visit

MOST_MEGABYTES = 50
_MOST_LETTERS = 20_000
_ROW_LABEL = "A row: numbers in the model's order, or a header and a row"


def asset(name: str) -> str:
    return (files("sweeps.serve") / "templates" / name).read_text("utf-8")


@contextmanager
def _telling(visit: Visit, upload: str = "") -> Iterator[None]:
    """A refusal becomes the page's message, and the case stays."""
    try:
        yield
    except (UserError, OSError) as error:
        visit.message = str(error).replace(f"{Path(upload).parent}/", "") if upload else str(error)


def build_page(model: Predictor, pile: LabellingQueue | None) -> gr.Blocks:
    def start() -> tuple[Visit, str, gr.Column]:
        visit = Visit(model, pile)
        return visit, visit.html(), gr.Column(visible=not pile)

    def act(visit: Visit | None, event: gr.EventData) -> tuple[Visit, str]:
        if visit is None:  # The server has been restarted, and may have another case in this place.
            visit = Visit(
                model, pile, message="The server was restarted, so that click wasn't saved. Please repeat it."
            )
            return visit, visit.html()
        with _telling(visit):
            if hasattr(event, "step"):
                visit.move(int(event.step))
            else:
                visit.answer(*(None if text is None else str(text) for text in (event.concept, event.value)))
        return visit, visit.html()

    def giver(read: Callable[[str], Sample], is_upload: bool) -> Callable[[Visit | None, str], tuple[Visit, str]]:
        def give(visit: Visit | None, given: str) -> tuple[Visit, str]:
            visit = visit or Visit(model, pile)
            with _telling(visit, given if is_upload else ""):
                visit.give(read(given))
            return visit, visit.html()

        return give

    with gr.Blocks(title="cbmsweep", analytics_enabled=False, delete_cache=(3600, 3600)) as page:
        visit = gr.State()
        with gr.Column(visible=False) as entry:  # Until `start` has answered, which would wipe an earlier input.
            if not pile and model.reads == "images":
                upload = gr.UploadButton("Choose an image", variant="primary", elem_id="upload")
            elif not pile:
                label = "A text" if model.reads == "text" else _ROW_LABEL
                box = gr.Textbox(label=label, submit_btn=True, max_length=_MOST_LETTERS, max_lines=6)
        panel = gr.HTML(
            js_on_load=asset("case.js"), elem_id="case", apply_default_css=False, most_megabytes=MOST_MEGABYTES
        )
        settings: dict[str, Any] = {
            "outputs": [visit, panel],
            "queue": False,
            "show_progress": "hidden",
            "api_visibility": "private",
        }
        page.load(start, **settings | {"outputs": [visit, panel, entry]})
        panel.submit(act, visit, trigger_mode="multiple", **settings)
        if not pile and model.reads == "images":
            upload.upload(giver(Path, is_upload=True), [visit, upload], **settings)
        elif not pile:
            box.submit(
                giver(str if model.reads == "text" else partial(_row, model), is_upload=False), [visit, box], **settings
            )
    return page


def _row(model: Predictor, text: str) -> Sample:
    """Read as `predict` reads a table."""
    names = model.deployed.blueprint.input_names
    lines = text.strip().splitlines()
    if len(lines) < 2:
        cells = re.split(r"\s*[,;\t]\s*| +", text.strip())
        if len(cells) != model.deployed.blueprint.vector_size or not all(re.match(NUMBER, c) for c in cells if c):
            raise UserError(
                f"Give {model.deployed.blueprint.vector_size} numbers, or a header and a row: {some(names, 30)}."
            )
        return [float(cell or "nan") for cell in cells]
    with TemporaryDirectory() as folder:
        table = Path(folder) / "row.csv"
        table.write_text(text, "utf-8")
        try:
            return read_cases(table, model).samples[0]
        except UserError as error:
            raise UserError(str(error).replace(str(table), "The row")) from None
