"""Which finished runs a sweep takes out of its study, and why."""

import json
from collections import Counter
from typing import Any

from cbmcore.config.errors import some
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.store.reading import read_row
from cbmcore.store.record import Entry
from cbmcore.swept import Stored
from sweeps.engine.planning.options import as_text
from sweeps.engine.scheduling.schedule import Schedule


def departure_notes(schedule: Schedule) -> list[str]:
    """List the finished runs that will leave the study. A search that is only continued may keep its winner's."""
    earlier = schedule.plan.earlier
    continued = {search.id for search in schedule.searches if not search.finished}
    leaving = {
        entry.run_id: entry
        for entry in (earlier.entries if earlier else ())
        if entry.run_id in schedule.stored and schedule.stored[entry.run_id].status in ("done", "pruned")
        if entry.run_id not in schedule.runs and entry.labels.search_id not in continued
    }
    if not leaving:
        return []
    alike: dict[object, list[Entry]] = {}
    for entry in leaving.values():
        alike.setdefault((entry.labels.arm, entry.labels.search_id or entry.config_id), []).append(entry)
    reasons: Counter[str] = Counter()
    for entries in alike.values():
        reasons[_reason(schedule, entries[0])] += len(entries)
    return [
        f"{len(leaving)} finished run(s) will leave the study once this sweep has a result. They stay in the store, "
        "and count again if you undo the change.",
        *(f"  {count}: {reason}" for reason, count in reasons.most_common(10)),
    ]


def _reason(schedule: Schedule, entry: Entry) -> str:
    plan = schedule.plan
    arm = entry.labels.arm
    points = [point for point in plan.points if point.arm.name == arm]
    if any(waiting.arm.name == arm for waiting in plan.waiting):
        return f"the parent of {arm} has runs to do. If it ends with the same weights, they stay"
    if not points:
        return f"the arm {arm} is no longer in the study"
    preset = points[0].arm.options.preset
    if preset != entry.labels.preset:
        return f"the preset is {preset}, not {entry.labels.preset}"
    point = min(points, key=lambda point: len(_changed_keys(entry.point, point.place)))
    job = plan.jobs.make(point, next(point.corners()), entry.labels.seed)
    before = Stored(schedule.store, read_row(schedule.store, entry.run_id)).config_for(job.config)
    searched = {*point.searched_keys, *json.loads(entry.labels.searched), *job.files}
    _, dataset = plan.configs.opened(job)
    now = {key: value for key, value in job.config.items() if key != "data.fit"}
    if isinstance(dataset.inputs, ImageFiles) and before["data.fit"] is not None:
        now["data.fit"] = dataset.inputs.fit or "crop"
    changed = [key for key in _changed_keys(before, now) if key not in searched]
    if changed:
        return some((f"{key} is {as_text(now[key])}, not {as_text(before[key])}" for key in changed), 3)
    if job.facts.data_fingerprint != entry.data_fingerprint:
        return "the data, its split, or how cbmsweep reads it has changed"
    if job.facts.code != entry.code:
        return "your own code has changed"
    if job.parent and job.row()["parent"] != read_row(schedule.store, entry.run_id).get("parent"):
        return "its parent has changed"
    if job.facts.config_id == entry.config_id and not point.is_searched:
        return "the study has other seeds"
    causes = [f"{key} has changed" for key in job.files]
    if searched - job.files.keys():
        causes.insert(0, "the search has changed")
    return (
        ", or ".join(causes) or "the backbone's weights have changed, or an upgrade has outdated it: see CHANGELOG.md"
    )


def _changed_keys(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [key for key in now if key in before and as_text(before[key]) != as_text(now[key])]
