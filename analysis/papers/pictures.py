"""The Minimal CBM paper's Figures 6 and 7, from each config's first seed."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from analysis.render.artefact import Artefact, Plot
from analysis.render.plotting import GREY, keyed_line, legend, new_panels, wrapped
from analysis.stats.comparison import Comparison
from analysis.stats.variants import Variant

_VALUES = ListedColormap(["#77AADD", "#EE8866", "#EEDD88", "#FFAABB", "#99DDFF", "#44BB99", "#BBCC33", "#AAAA00"])


def artefacts(comparison: Comparison) -> Iterator[Artefact]:
    def stored(picture: str) -> dict[Variant, pd.DataFrame]:
        found = {variant: comparison.rows("pictures", variant, picture) for variant in comparison.plotted}
        found = {
            v: rows[(rows.run_id == v.run_ids[0]) & (rows.picture == picture) & (rows.split == "test")]
            for v, rows in found.items()
        }
        return {variant: rows for variant, rows in found.items() if len(rows)}

    maps = stored("decision_map")
    if maps:
        caption = (
            "Over the plane of the two inputs, for the first seed: the first concept's likeliest value, a colour each, "
            "with the test samples in their true value's colour; then its highest and second-highest probability. "
            "Where both are high, the model is confident of two values at once."
        )
        yield Plot(
            "minimal_figure_6",
            "One-vs-rest against multiclass (Minimal Figure 6)",
            caption,
            lambda: _maps(maps),
        )
    densities = stored("latent_density")
    if densities:
        caption = (
            "The test distribution of the first concept's z given its true value. The vertical lines are the 5th and "
            "95th percentiles, which Koh et al. write as corrections in place of those distributions."
        )
        yield Plot(
            "minimal_figure_7",
            "p(z | c) against the percentile rule (Minimal Figure 7)",
            caption,
            lambda: _densities(densities),
        )


def _maps(maps: dict[Variant, pd.DataFrame]) -> Figure:
    figure, all_axes = new_panels(3 * len(maps), height=2.7)
    titles = {"value": "Likeliest value", "first": "Highest probability", "second": "Second highest"}
    for row, (variant, rows) in enumerate(maps.items()):
        for axes, (series, title) in zip(all_axes[3 * row :], titles.items(), strict=False):
            grid = rows[rows.series == series].pivot(index="y", columns="x", values="value")
            scale = (
                {"cmap": _VALUES, "vmin": -0.5, "vmax": _VALUES.N - 0.5}
                if series == "value"
                else {"cmap": "viridis", "vmin": 0, "vmax": 1}
            )
            mesh = axes.pcolormesh(grid.columns, grid.index, grid, rasterized=True, **scale)  # type: ignore[arg-type]
            if series == "value":
                points = rows[rows.series == "sample"]
                axes.scatter(points.x, points.y, 10, points.value, edgecolors="black", linewidths=0.4, **scale)  # type: ignore[arg-type]
            axes.set(title=title, xticks=[], yticks=[])
        coding = variant.config.get("model.categorical", "").replace("_", "-")
        all_axes[3 * row].set_ylabel(wrapped(", ".join(filter(None, [variant.label, coding]))))
        figure.colorbar(mesh, ax=axes, label="Probability")
    return figure


def _densities(densities: dict[Variant, pd.DataFrame]) -> Figure:
    figure, all_axes = new_panels(len(densities), height=2.4)
    for axes, (variant, rows) in zip(all_axes, densities.items(), strict=True):
        for series, dashes in (("absent", "--"), ("present", "-")):
            density = rows[rows.series == series]
            keyed_line(axes, variant, f"concept {series}", density.x, density.value, linestyle=dashes)
        for x in rows.x[rows.series == "percentile"]:
            axes.axvline(x, color=GREY, linestyle=":", label="percentiles")
        axes.set(title=wrapped(variant.label), xlabel="z", ylabel="Density")
    return legend(figure)
