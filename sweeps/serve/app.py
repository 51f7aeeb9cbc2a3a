"""The page's routes. Without a pile, visitors correct samples of their own; with one, a team labels it.

The journal and the team are only ever touched from the event loop, so they need no locks.
"""

import sqlite3
from dataclasses import asdict
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from cbmcore.config.digests import digest
from cbmcore.config.errors import UserError
from cbmcore.exporting.predictor import Predictor
from sweeps.serve.guard import Guard
from sweeps.serve.journal import Answer
from sweeps.serve.labelling import Labelling
from sweeps.serve.questions import LABEL, Questionnaire
from sweeps.serve.team import Rater
from sweeps.serve.views import Case, Json, Views
from sweeps.serve.visitors import MOST_MEGABYTES, GivenCases, SampleRequest, form_fields, picture_of

_MOST_LISTED = 1000
Body = TypeVar("Body", bound=BaseModel)


class AnswerRequest(BaseModel):
    """One answer, as the page sends it."""

    token: str = Field(min_length=8, max_length=100)
    sample: str
    rater: str = ""
    column: str
    value: str | None = Field(max_length=1000)


class MoveRequest(BaseModel):
    """A person's wish for another sample. `Team.move` says what `to` may be."""

    rater: str
    start: str | None = None
    to: str


class MapRequest(BaseModel):
    """A person's wish to see where the model sees a concept."""

    sample: str
    rater: str = ""
    column: str


class CorrectingRoutes:
    """The routes for samples that visitors give."""

    def __init__(self, model: Predictor, questionnaire: Questionnaire, views: Views) -> None:
        self._model = model
        self._questionnaire = questionnaire
        self._views = views
        self._cases = GivenCases(model)
        self.routes = [Route("/sample", self.sample, methods=["POST"])]

    async def setup(self, request: Request) -> Response:
        fields = [asdict(field) for field in form_fields(self._model)]
        return JSONResponse(self._views.of_model() | {"pile": None, "fields": fields, "megabytes": MOST_MEGABYTES})

    async def sample(self, request: Request) -> Response:
        most_megabytes = 1.4 * MOST_MEGABYTES * len(self._model.preparer.parts)  # Base64 adds a third.
        case = await run_in_threadpool(self._cases.add, await _parsed(request, SampleRequest, most_megabytes))
        return JSONResponse({"case": self._views.of_case(case), "state": self._views.of_answers(case, {})})

    async def answer(self, request: Request) -> Response:
        sent = await _parsed(request, AnswerRequest)
        given = self._cases[sent.sample]
        value = self._questionnaire.checked(sent.column, sent.value, ())
        if value is None:
            given.sheet.pop(sent.column, None)
        else:
            given.sheet[sent.column] = value
        return JSONResponse({"state": self._views.of_answers(given.case, given.sheet)})

    async def map(self, request: Request) -> Response:
        sent = await _parsed(request, MapRequest)
        given = self._cases[sent.sample]

        def draw() -> Json:
            with self._cases.lock:
                return self._views.of_map(given.prepared, sent.column, given.sheet)

        return JSONResponse(await run_in_threadpool(draw))

    async def picture(self, request: Request) -> Response:
        picture = self._cases[request.path_params["key"]].pictures.get(request.path_params["place"])
        return Response(picture, 200 if picture else 404, media_type="image/jpeg")


class LabellingRoutes:
    """The routes for a pile."""

    def __init__(self, model: Predictor, questionnaire: Questionnaire, views: Views, labelling: Labelling) -> None:
        self._model = model
        self._questionnaire = questionnaire
        self._views = views
        self._labelling = labelling
        self._pile = labelling.pile
        self._team = labelling.team
        self.routes = [Route("/move", self.move, methods=["POST"]), Route("/mine", self.mine)]

    async def setup(self, request: Request) -> Response:
        labels = self._labelling.table.path
        return JSONResponse(self._views.of_model() | {"pile": {"id": digest(str(labels)), "labels": labels.name}})

    async def move(self, request: Request) -> Response:
        sent = await _parsed(request, MoveRequest)
        rater = self._team.rater(sent.rater)
        key = self._team.move(rater, sent.start, sent.to)
        while key:
            case = await self._case(key)
            if case:
                return JSONResponse({"case": self._views.of_case(case)} | self._standing(rater, case))
            key = self._team.move(rater, None, "next")
        return JSONResponse({"case": None} | self._standing(rater, None))

    async def answer(self, request: Request) -> Response:
        """Save an answer, and only then reply."""
        sent = await _parsed(request, AnswerRequest)
        rater = self._team.rater(sent.rater)
        self._require_in_pile(sent.sample)
        value = self._questionnaire.checked(sent.column, sent.value, self._team.added_classes)
        self._labelling.journal.add([Answer(sent.sample, rater.name, sent.column, value, sent.token)])
        return JSONResponse(self._standing(rater, await self._case(sent.sample)))

    async def mine(self, request: Request) -> Response:
        """List a person's newest samples, with their classes and how many concepts they have answered."""
        rater = self._team.rater(request.query_params.get("rater", ""))
        rows = []
        for key in rater.visited[::-1][:_MOST_LISTED]:
            sheet = self._team.sheet(rater, key)
            concepts = len(sheet.keys() - {LABEL})
            rows.append({"key": key, "name": self._pile.name(key), "label": sheet.get(LABEL), "concepts": concepts})
        return JSONResponse(rows)

    async def picture(self, request: Request) -> Response:
        key = request.path_params["key"]
        self._require_in_pile(key)
        picture = await run_in_threadpool(picture_of, self._model, self._pile.sample(key), request.path_params["place"])
        return Response(picture, media_type="image/jpeg")

    async def map(self, request: Request) -> Response:
        sent = await _parsed(request, MapRequest)
        self._require_in_pile(sent.sample)
        sheet = self._team.sheet(self._team.rater(sent.rater), sent.sample)

        def draw() -> Json:
            with self._labelling.scorer.model_lock:
                return self._views.of_map(self._model.prepare(self._pile.sample(sent.sample)), sent.column, sheet)

        return JSONResponse(await run_in_threadpool(draw))

    def _require_in_pile(self, key: str) -> None:
        if key not in self._pile:
            raise UserError("The server's data doesn't have this sample.")

    async def _case(self, key: str) -> Case | None:
        scorer = self._labelling.scorer
        encoded = scorer.encoded.get(key) or await run_in_threadpool(scorer.encode_now, key)
        if encoded is None:
            return None
        return Case(key, self._pile.name(key), self._pile.sample(key), encoded, self._pile.own_sheets(key))

    def _standing(self, rater: Rater, case: Case | None) -> Json:
        return {
            "state": case and self._views.of_answers(case, self._team.sheet(rater, case.key)),
            "rater": rater.name,
            "progress": asdict(self._team.progress(rater)),
            "added_classes": list(self._team.added_classes),
            "problem": self._labelling.table.problem,
        }


def build_app(
    model: Predictor,
    labelling: Labelling | None,
    is_blind: bool = False,
    is_on_loopback: bool = True,
    password: str = "",
) -> Starlette:
    questionnaire = Questionnaire(model)
    views = Views(model, questionnaire, is_blind)
    api: CorrectingRoutes | LabellingRoutes
    if labelling:
        api = LabellingRoutes(model, questionnaire, views, labelling)
    else:
        api = CorrectingRoutes(model, questionnaire, views)
    common = [
        Route("/setup", api.setup),
        Route("/answer", api.answer, methods=["POST"]),
        Route("/map", api.map, methods=["POST"]),
        Route("/picture/{key}/{place:int}", api.picture),
    ]
    page = StaticFiles(packages=[("sweeps.serve", "page")], html=True)
    return Starlette(
        routes=[Mount("/api", routes=common + api.routes), Mount("/", page)],
        middleware=[Middleware(Guard, is_on_loopback, password)],
        exception_handlers={UserError: _refuse, sqlite3.Error: _ask_to_retry},
        lifespan=(lambda app: labelling.running()) if labelling else None,
    )


async def _parsed(request: Request, kind: type[Body], most_megabytes: float = 1) -> Body:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > most_megabytes * 2**20:
            raise UserError(f"The request is too large. A file may have {MOST_MEGABYTES} MB.")
    try:
        return kind.model_validate_json(content)
    except ValidationError as error:
        mistake = error.errors()[0]
        raise UserError(f"{' '.join(map(str, mistake['loc'])) or 'The request'}: {mistake['msg']}.") from None


def _refuse(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": str(error)}, 400)


def _ask_to_retry(request: Request, error: Exception) -> Response:
    """The page keeps an answer and sends it again, so a full disk loses nothing once there is room."""
    return JSONResponse({"error": f"The server can't save: {error}."}, 503)
