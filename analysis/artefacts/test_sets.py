"""Every config on each further test set, and against the noise on the test images."""

from collections.abc import Iterator
from functools import partial

from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot, by_variant, table
from analysis.render.bands import against_values
from analysis.render.plotting import legend, line_style, new_panels, wrapped
from analysis.stats.cells import Absent, Cell, mark_winner
from analysis.stats.comparison import Comparison
from analysis.stats.people import PERFECT_EXPERT
from analysis.stats.variants import Variant
from cbmcore.store.specs import noise_share, on_test_set


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    for number, name in enumerate(comparison.test_sets, 1):
        columns: dict[str, list[object]] = {}
        for metric, title in _titles(comparison).items():
            stored = on_test_set(name, metric)
            if stored in comparison.metrics:
                columns[title] = _column(comparison, stored)
        on_test = [comparison.cell(variant, comparison.measure) for variant in comparison.variants]
        columns[f"{comparison.measure_name}, test split"] = list(on_test)
        caption = f"Calibration and decision rule are those of validation. {PERFECT_EXPERT}"
        yield table(
            comparison, f"test_set_{number}", f"On the test set {name}", caption, by_variant(comparison, columns)
        )
    if any(map(noise_share, comparison.test_sets)):
        caption = "The share of each test image's pixels that are noise. Bands are one standard deviation over seeds."
        yield Plot("against_test_noise", "Each arm against test noise", caption, partial(_noise_plot, comparison))


def _titles(comparison: Comparison) -> dict[str, str]:
    titles = {comparison.measure: comparison.measure_name}
    if comparison.is_unbalanced:
        titles["balanced_accuracy"] = "Balanced accuracy (%)"
    if comparison.is_binary:
        titles |= {"auroc": "AUROC", "sensitivity": "Sensitivity (%)", "specificity": "Specificity (%)"}
    titles |= {f"corrected_{comparison.measure}": "All corrected (%)", "concept_accuracy": "Concept accuracy (%)"}
    return titles | {area: f"Area, {policy.marked} (%)" for policy, area in comparison.policies.items()}


def _column(comparison: Comparison, metric: str) -> list[object]:
    """Return a metric for every config. The best is marked only if all were scored on the same set."""
    spec = comparison.spec(metric)
    cells = [comparison.cell(variant, metric) for variant in comparison.variants]
    contents = {comparison.content_of(variant, spec.part) for variant in comparison.variants} - {frozenset()}
    return mark_winner(cells, spec.higher_is_better) if len(contents) == 1 else list(cells)


def by_noise(comparison: Comparison, variant: Variant, metric: str) -> dict[float, Cell | Absent]:
    """Return a metric at each share of test noise, from 0."""
    shares = {name: noise_share(name) for name in comparison.test_sets}
    names = {0.0: ""} | {share: name for name, share in shares.items() if share}
    return {share: comparison.cell(variant, on_test_set(name, metric)) for share, name in names.items()}


def _noise_plot(comparison: Comparison) -> Figure:
    figure, all_axes = new_panels(2, sharey=True)
    titles = {comparison.measure: "Predicted concepts", f"corrected_{comparison.measure}": "All corrected"}
    for axes, (metric, title) in zip(all_axes, titles.items(), strict=True):
        lines = []
        for variant in comparison.plotted:
            style = line_style(variant, comparison.plotted, markers=True) | {"label": wrapped(variant.label)}
            lines.append((by_noise(comparison, variant, metric), style))
        against_values(axes, lines)
        axes.set(xlabel="Test noise", title=title)
    all_axes[0].set_ylabel(comparison.measure_name)
    return legend(figure)
