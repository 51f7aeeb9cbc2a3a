"""Running the labelling page in a test: as a server of its own, or in this process."""

import re
import secrets
import subprocess
from contextlib import contextmanager

from starlette.testclient import TestClient

from sweeps.serve.app import build_app
from sweeps.serve.labelling import LabellingOptions, open_labelling

from support import CBMSWEEP, wait_for

ODD = "<img src=x onerror=alert(1)>${7*7}{{value}}"


@contextmanager
def serving(*arguments, port=0, **options):
    """Yield the address of a real server, which is killed at the end."""
    command = [*CBMSWEEP, "serve", *map(str, arguments), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as server:
        try:
            line = next(line for line in server.stdout if line.startswith("The page is at"))
            yield re.search(r"https?://[\d.:]+\d", line)[0]
        finally:
            server.kill()


def client_of(model, labelling=None, **options):
    return TestClient(build_app(model, labelling, **options), "http://127.0.0.1")


@contextmanager
def labelling(model, data, labels, is_blind=False, **options):
    """Yield a function that gives a `Person` by name. The whole pile is scored by then."""
    with (
        open_labelling(model, LabellingOptions(data, labels, **options)) as opened,
        client_of(model, opened, is_blind=is_blind) as client,
    ):
        wait_for(lambda: len(opened.scorer.encoded) + len(opened.scorer.unreadable) == len(opened.pile.keys))
        yield lambda name: Person(client, name)


class Person:
    """Sends what the page would."""

    def __init__(self, client, name):
        self.client = client
        self.name = name
        self.case = None
        self.move("resume")

    def move(self, to="next"):
        start = self.case and self.case["key"]
        self.reply = self.client.post("/api/move", json={"rater": self.name, "start": start, "to": to}).json()
        self.case = self.reply.get("case")
        return self.case

    def answer(self, column, value, token=None):
        sent = {"sample": self.case["key"], "rater": self.name, "column": column, "value": value}
        self.reply = self.client.post("/api/answer", json=sent | {"token": token or secrets.token_hex()}).json()
        return self.reply

    @property
    def row(self):
        """The sample's position in its table."""
        return int(self.case["name"].removeprefix("Row ")) - 1
