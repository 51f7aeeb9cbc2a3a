"""A whole small paper: a new model, a new policy, two baselines, a data ablation, a table and two plots.

    python examples/small_paper.py [PRESET] [WBCATT_FOLDER]

It writes results/small_paper/paper.tex, for pdflatex, beside the table and plots that it includes.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn

import cbmcore
from sweeps import Arm, ByPreset, LogUniform, Study


class RehearsedConfig(cbmcore.ModelConfig):
    rehearsal_rate: float = 0.25


@cbmcore.register_model("rehearsed")
class RehearsedCbm(cbmcore.ConceptModel):
    """A CBM that rehearses corrections: in training, its head sees some true concepts among the predicted ones."""

    Config = RehearsedConfig

    def __init__(self, config: RehearsedConfig, problem: cbmcore.Problem) -> None:
        super().__init__(config, problem)
        self.encoder = nn.Linear(problem.features, self.columns.width)
        self.head = nn.Linear(self.columns.width, self.outputs)

    def encode(self, features: Tensor) -> Tensor:
        return self.encoder(features)

    def predict(self, state: Tensor, correction: cbmcore.Correction | None = None, level: int | None = None) -> Tensor:
        concepts = self.concept_probabilities(state)
        return self.head(concepts if correction is None else torch.where(correction.mask, correction.values, concepts))

    def loss_terms(self, state: Tensor, batch: cbmcore.Batch, step: cbmcore.Step) -> dict[str, Tensor]:
        drawn = torch.rand(len(state), len(self.problem.concepts), device=state.device) < self.config.rehearsal_rate
        output = self.predict(state, cbmcore.Correction(batch.concepts, drawn[:, self.columns.owner] & batch.known))
        concept_loss = self.columns.loss(state, batch.concepts, batch.known)
        return {"task": self.task_loss(output, batch.target), "concept": concept_loss}


@cbmcore.register_policy("sway")
def sway(seen: cbmcore.Situation, corrected: Tensor) -> Tensor:
    """Ask next for the concept whose answer is expected to move the class probabilities most."""
    now, columns = seen.output().softmax(1), seen.model.columns
    scores = []
    for j, concept in enumerate(columns.concepts):
        chances = seen.probabilities[:, columns.owner == j]
        chances = torch.cat([1 - chances, chances], 1) if concept.kind == "binary" else chances
        moves = [(seen.output_if(j, value).softmax(1) - now).abs().sum(1) for value in range(chances.shape[1])]
        scores.append((chances * torch.stack(moves, 1)).sum(1))
    return torch.stack(scores, 1)


NAMES = {"cbm": "CBM", "cem": "CEM", "rehearsed": "Ours"}
STUDY = Study(
    question="Does rehearsing corrections in training make them work better, also with little data?",
    base={
        "data.name": ByPreset("toy_birds", "wbcatt", "wbcatt"),
        "data.max_per_class": ByPreset(10, None, None),
        "train.epochs": ByPreset(1, 40, 100),
        "train.head_lr": 0.02,
        "train.keep": "best",
        "train.patience": 10,
        "model.concept_weight": 1,
        "eval.policies": "random,confidence,sway",
    },
    arms=[
        Arm(
            name,
            {"model.name": name},
            grid={"data.train_fraction": ByPreset([0.3, 1], [0.03, 0.1, 0.3, 1], [0.03, 0.1, 0.3, 1])},
            search={"train.lr": LogUniform(3e-4, 3e-2)},
        )
        for name in NAMES
    ],
    seeds=ByPreset(1, 3, 5),
    samples=ByPreset(1, 3, 16),
)

PAGE = r"""\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}\begin{document}
\twocolumn[\section*{Rehearsing corrections}]\input{table}
\begin{figure}[ht]\includegraphics[width=\linewidth]{policies}\caption{Our model under each policy.}\end{figure}
\begin{figure}[ht]\includegraphics[width=\linewidth]{data}\caption{With less training data.}\end{figure}
\end{document}"""

if __name__ == "__main__":
    preset, data = [*sys.argv[1:], None, None][:2]
    out, whole = Path("results/small_paper"), {"data.train_fraction": 1}
    results = STUDY.run(preset=preset, data=data, out=out)

    columns = {"accuracy": "Accuracy", "corrected_accuracy": "All corrected"}
    columns |= {"correction_auc@random": "Area, random", "correction_auc@sway": "Area, sway"}
    table = results.table(NAMES, columns, where=whole)
    print(table)
    table.to_latex(out / "table.tex", caption="Accuracy in percent, and the area under two correction curves")
    results.curves(["sway", "confidence", "random"], "rehearsed", where=whole).savefig(out / "policies.pdf")
    results.curves(arms=NAMES, against="data.train_fraction").savefig(out / "data.pdf")
    (out / "paper.tex").write_text(PAGE)
