"""Every shipped study plans at every preset, and runs at smoke to the artefacts that it promises."""

import re

import pytest

import analysis
from cbmcore import UserError
from sweeps.engine.planning.options import Options
from sweeps.engine.planning.plan import Plan
from sweeps.engine.planning.study_files import find_study, shipped_studies
from sweeps.engine.scheduling.recorder import counts_of

from support import sweep_here

RANDOM_WEIGHTS = {"backbone.pretrained": False}


NAMED = {
    "correction curves": ["corrections", "correction_areas"],
    "results per level": ["matryoshka_table_2"],
    "leakage, if the table has nuisances": ["minimal_table_3"],
    "the combined model against its parents": ["combined_against_parents"],
    "URR against γ": ["urr_against_gamma", "urr_gamma_correlation"],
    "accuracy, concept quality and correction area against the labelled rows": ["against_concept_fraction"],
    "the spectral ratio": ["spectral_ratio"],
    "search analysis": ["search_importance", "search_effects", "search_progress"],
    "Matryoshka D.2, D.4 and D.6": ["matryoshka_table_2", "ordering_stability", "decay_per_concept"],
}


def promised(study):
    """The keys of everything in a study's list. An entry that names nothing known is an error."""
    for text in study.artefacts:
        if text in NAMED:
            yield from NAMED[text]
            continue
        found = re.fullmatch(r"(Matryoshka|Minimal) (Table|Figure)s? (.*)", text)
        span = re.fullmatch(r"(\d) to (\d)", found[3])
        for number in range(int(span[1]), int(span[2]) + 1) if span else re.findall(r"\d+\w?", found[3]):
            key = f"{found[1]}_{found[2]}_{number}".lower()
            yield "ranking" if re.fullmatch("matryoshka_table_[789]", key) else key


def test_a_study_without_stages_refuses_that_preset():
    with pytest.raises(UserError, match="has no preset staged"):
        Plan(find_study("demo"), "staged", Options(dry_run=True), "")


@pytest.mark.parametrize("name", shipped_studies())
def test_a_study_plans(name, table):
    for preset in ("quick", "paper", "staged") if name == "mcbm_cub" else ("quick", "paper"):
        assert Plan(
            find_study(name), preset, Options(data=table if name == "custom" else None, dry_run=True), ""
        ).points


# These have the arms and the artefacts of leakage_toy or matryoshka_cub, on data that is tested elsewhere.
REPEATS = (
    *(f"minimal_{dataset}" for dataset in ("awa2", "cifar10", "cub", "mpi3d", "shapes3d", "wbcatt")),
    *(f"matryoshka_{dataset}" for dataset in ("celeba", "lad")),
)
RUN = [pytest.param(name, marks=pytest.mark.slow if name in REPEATS else ()) for name in shipped_studies()]


@pytest.mark.parametrize("name", [case for case in RUN if case.values != ("benchmark",)])  # See test_leaderboard.py.
def test_a_study_gives_what_it_promises(name, generated, table, tmp_path):
    source = Plan(find_study(name), "smoke", Options(dry_run=True), "").setups()[0].config.data
    data = table if name == "custom" else generated(source.name) if source.needs_files else None
    pinned = {
        "mpi3d": lambda: {"data.positions": 2},
        "cifar10": lambda: {"data.clip": str(generated("clip"))},
        **dict.fromkeys(("cub", "lad", "celeba", "awa2", "wbcatt"), lambda: RANDOM_WEIGHTS),
    }.get(source.name, dict)()
    if name == "baselines_cub":
        phrases = {
            "model.phrases": str(generated("cifar10") / "cifar10_filtered.txt"),
            "model.clip": str(generated("clip")),
        }
        pinned = pinned | phrases | {"model.clip_cutoff": -1, "model.projection_cutoff": -1}
    schedule = sweep_here(name, tmp_path, data=data, pinned=pinned)
    assert counts_of(schedule)["done"] == schedule.total > 0

    results = analysis.load(tmp_path)
    made = {key.partition("/")[2] for key in (*analysis.tables(results), *analysis.figures(results))}
    assert set() < set(promised(find_study(name).study)) <= made


def test_each_baselines_search_starts_from_its_authors_settings():
    """Epochs, rates, decay and concept weights from Koh et al., Espinosa Zarlenga et al., Xu et al. and the others."""
    expected = {
        "cbm joint": (300, 1e-3 / 2.12, 4e-4 * 2.12, 0.01),
        "cbm sequential": (300, 0.01, 4e-5, 1 / 112),
        "cbm independent": (300, 0.01, 4e-5, 1 / 112),
        "hard": (200, 1e-4, 0, 1),
        "cem": (300, 0.01, 4e-6, 5 / 112),
        "ecbm": (300, 0.01, 4e-5, 1),
        "arcbm": (200, 1e-4, 0, 1),
        "scbm": (300, 1e-4, 0, 1),
        "minimal": (250, 2e-2, 4e-5, 0.1),
    }
    plan = Plan(find_study("baselines_cub"), "paper", Options(dry_run=True, arms=tuple(expected)), "")
    for point in plan.selected_points:
        config = plan.configs.setup(point.values, None).config
        train, dotted = config.train, config.dotted()
        assert (train.epochs, train.lr, train.weight_decay, config.model.concept_weight) == expected[point.arm.name]
        assert train.schedule != "step" or train.step_epochs < train.epochs
        assert all(span.low <= dotted[key] <= span.high for key, span in point.space.items())
        assert config.data.votes == "koh"
        assert config.backbone.aux_weight == 0.4 * point.arm.name.startswith("cbm")
        assert train.mode == "joint" or (train.head_epochs >= 500 and train.head_lr == 1e-3)
