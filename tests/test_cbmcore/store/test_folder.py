"""Results in a bucket, against a mock S3 server that can refuse requests."""

import json
import time
from types import SimpleNamespace

import pandas as pd
import pytest
from moto.s3.exceptions import S3AccessDeniedError
from moto.s3.responses import S3Response

from cbmcore.config.errors import ResultsError
from cbmcore.store import folder
from cbmcore.store.folder import Folder
from cbmcore.store.lease import Lease
from sweeps import Arm, Study

from support import ROOT, sweep_here

STUDY = Study("?", [Arm("cbm")], {"data.name": "table", "model.name": "cbm", "train.epochs": 6}, seeds=1)


@pytest.fixture
def gate(bucket, monkeypatch):
    """Sees each request under the IAM action that the server gives it, and denies those for which `denies` is true."""
    gate = SimpleNamespace(actions=set(), denies=lambda action, key: False)

    def authorize(response, bucket_name=None, key_name=None):
        action = f"s3:{response.data['Action']}"
        gate.actions.add(action)
        if gate.denies(action, response.path):
            raise S3AccessDeniedError

    monkeypatch.setattr(S3Response, "_authenticate_and_authorize_s3_action", authorize)
    monkeypatch.setattr(folder, "_SECONDS_BEFORE_RETRIES", (0, 0, 0))
    return gate


def test_the_shipped_policy_allows_every_request_of_a_sweep(gate, bucket, table):
    sweep_here(STUDY, bucket, data=table, checkpoint_seconds=0)
    Folder(bucket).check_rights()
    policy = json.loads((ROOT / "examples/s3_policy.json").read_text())
    allowed = {action for statement in policy["Statement"] for action in statement["Action"]}
    # The server calls a HEAD of a key by its own name, where AWS asks for the right to get the object.
    assert {"s3:PutObject", "s3:DeleteObject"} <= gate.actions - {"s3:HeadObject"} <= allowed


@pytest.mark.parametrize(
    ("action", "message"),
    [("s3:PutObject", "Could not write"), ("s3:GetObject", "can't be read"), ("s3:DeleteObject", "Could not delete")],
)
def test_a_missing_right_is_found_and_named(action, message, gate, bucket):
    gate.denies = lambda asked, key: asked == action
    with pytest.raises(ResultsError, match=message) as raised:
        Folder(bucket).check_rights()
    assert "hidden" not in str(raised.value)


def test_a_run_trains_on_through_a_few_lost_checkpoints(gate, bucket, table):
    refused = []

    def denies(action, key):
        is_denied = action == "s3:PutObject" and "checkpoints/" in key and len(refused) < limit
        refused.extend([key] if is_denied else [])
        return is_denied

    gate.denies = denies
    limit = 8  # Two checkpoints, each tried four times.
    schedule = sweep_here(STUDY, bucket, data=table, checkpoint_seconds=0, first_seed=2)
    assert [outcome.status for outcome in schedule.outcomes] == ["done"]
    assert len(refused) == 8

    limit = 1000
    with pytest.raises(ResultsError, match="Could not write checkpoints/"):
        sweep_here(STUDY, bucket, data=table, checkpoint_seconds=0, first_seed=1)


def test_gcs_gives_up_soon_and_is_written_once_a_second(tmp_path):
    store = Folder("gs://anonymous@results/sweep?endpoint_override=127.0.0.1:9&scheme=http")
    (settings,) = store.files.__reduce__()[1]
    assert settings["retry_time_limit"].total_seconds() == 15

    times = []

    def open_output_stream(path, compression):
        times.append(time.monotonic())
        return (tmp_path / "upload").open("wb")

    store.files = SimpleNamespace(type_name=store.files.type_name, open_output_stream=open_output_stream)
    store.write("status.json", b"1")
    store.write("status.json", b"2")
    assert times[1] - times[0] >= 1


def test_a_users_own_parquet_files_do_not_make_their_optuna_log_ours(tmp_path):
    (tmp_path / "runs").mkdir()
    pd.DataFrame({"loss": [0.5]}).to_parquet(tmp_path / "runs/first.parquet")
    (tmp_path / "optuna.log").write_text("theirs")
    with pytest.raises(ResultsError, match="wasn't written by cbmsweep"), Lease(Folder(tmp_path)).held():
        pass
    assert (tmp_path / "optuna.log").read_text() == "theirs"
