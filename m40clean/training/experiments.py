"""The experiments of the two papers, as data, with the figures that they report.

Goyal et al. (2021) is cited by the table numbers of its review version.
"""

from collections.abc import Iterable
from typing import NamedTuple

from m40clean.errors import BadInput
from m40clean.training.protocols import PROTOCOLS, Protocol

SCANS, SCANS_WITHOUT_BACKGROUND = "main_split", "main_split_nobg"
_FIVE = ("pointnet", "pointnet2", "dgcnn", "rscnn", "simpleview")


class Cell(NamedTuple):
    setting: str
    network: str
    protocol: Protocol
    paper: str
    """The published figure; empty if there is none."""
    train: str = "v0"
    test: str = "v0"
    """Each is a version of ModelNet40, or a folder of ScanObjectNN."""
    measure: str = "accuracy"
    """Or `class_accuracy`, `validation`, `probe`, `milliseconds`."""


class Experiment(NamedTuple):
    about: str
    seeds: int
    cells: list[Cell]
    note: str = ""


def _row(setting: str, protocol: str | Protocol, figures: str, **rest: str) -> list[Cell]:
    """A cell for each of the five networks that has a figure."""
    chosen = PROTOCOLS[protocol] if isinstance(protocol, str) else protocol
    pairs = zip(_FIVE, figures.split(), strict=True)
    return [Cell(setting, name, chosen, paper, **rest) for name, paper in pairs if paper != "-"]


def _cleaning(train: str, test: str, paper: str, turns: str = "none") -> Cell:
    setting = f"train {train}{' with random turns' * (turns == 'any')}, test {test}"
    return Cell(
        setting, "pointnext-s", PROTOCOLS["pointnext"].changed(turns=turns), paper, train, test
    )


def _table(about: str, *rows: Iterable[Cell], note: str = "") -> Experiment:
    return Experiment(about, 4, [cell for row in rows for cell in row], note)


_SIMPLEVIEW = PROTOCOLS["simpleview"]
_LADDER = {"v0": ["93.3", "93.2", "", "", ""], "v1": ["92.9", "92.8", "92.9", "93.5", "93.6"]}
_ABLATIONS = {
    "simpleview": "92.9±0.3",
    "simpleview-1-view": "90.7±0.1",
    "simpleview-3-views": "92.1±0.2",
    "simpleview-orthographic": "92.7±0.3",
    "simpleview-pooling": "91.8±0.3",
    "simpleview-min-depth": "92.8±0.4",
}

EXPERIMENTS = {
    "ladder": Experiment(
        "PointNeXt-S on test v0 to v4, trained on v0 and on v1",
        1,
        [
            _cleaning(train, f"v{number}", paper)
            for train, figures in _LADDER.items()
            for number, paper in enumerate(figures)
        ],
        "Our v4 is turned by geometry alone; the paper's own v4 is the experiment 'probe'.",
    ),
    "rotation": Experiment(
        "PointNeXt-S trained without and with random turns about y",
        1,
        [_cleaning("v1", "v3", "93.5"), _cleaning("v1", "v3", "91.4", turns="any")],
    ),
    "probe": Experiment(
        "Turn each mispredicted test tv_stand by 90 degrees, and predict it again",
        1,
        [
            _cleaning("v1", "v3", "93.5"),
            _cleaning("v1", "v3", "93.6")._replace(setting="the same, turned", measure="probe"),
        ],
    ),
    "table2": _table(
        "What augmentation, selection and loss each add",
        _row(
            "PointNet++ augmentation, CE, best test",
            PROTOCOLS["pointnet2"].changed(selection="best-test"),
            "89.7±0.3 91.0±0.3 90.5±0.2 90.4±0.3 -",
        ),
        _row("pointnet2", "pointnet2", "89.0±0.2 89.8±0.2 90.0±0.4 89.4±0.1 -"),
        _row("dgcnn-ce-final", "dgcnn-ce-final", "89.1±0.2 92.1±0.1 91.1±0.3 91.1±0.3 -"),
        _row("simpleview", "simpleview", "89.2±0.9 92.7±0.1 91.9±0.2 91.7±0.3 -"),
    ),
    "table3": _table(
        "Five networks under the protocols of PointNet++, RSCNN and DGCNN",
        *(
            _row(name, name, figures)
            for name, figures in {
                "pointnet2": "89.0±0.2 89.8±0.2 90.0±0.4 89.4±0.1 90.7±0.3",
                "pointnet2-vote": "89.1±0.2 90.0±0.3 90.5±0.4 90.2±0.2 91.0±0.2",
                "rscnn": "90.0±0.3 92.7±0.1 92.2±0.1 92.1±0.1 92.9±0.2",
                "rscnn-vote": "90.1±0.2 93.3±0.3 92.8±0.5 92.5±0.2 93.2±0.1",
                "dgcnn-ce": "90.1±0.2 92.6±0.2 91.9±0.2 91.9±0.2 93.1±0.1",
                "dgcnn-smooth": "90.5±0.1 93.1±0.2 92.7±0.1 92.5±0.1 93.6±0.3",
            }.items()
        ),
    ),
    "table4": _table(
        "Five networks under DGCNN's protocol, without selection on the test set",
        _row("dgcnn-ce-final", "dgcnn-ce-final", "89.1±0.2 92.1±0.1 91.1±0.3 91.1±0.3 92.5±0.3"),
    ),
    "table5": _table(
        "Five networks under the SimpleView protocol",
        _row("accuracy", _SIMPLEVIEW, "89.2±0.9 92.7±0.1 92.3±0.3 91.7±0.3 93.0±0.4"),
        _row(
            "class accuracy",
            _SIMPLEVIEW,
            "85.1±0.6 90.0±0.3 89.1±0.3 88.5±0.4 90.5±0.8",
            measure="class_accuracy",
        ),
        _row("ms for one object", _SIMPLEVIEW, "3.0 20.7 7.3 4.3 5.0", measure="milliseconds"),
        note="The paper's times are from an RTX 2080 Ti; ours are from this machine.",
    ),
    "table6": _table(
        "ScanObjectNN, and transfer between it and ModelNet40",
        _row("ScanObjectNN", "scanobjectnn", "68.2 77.9 78.1 - 79.5±0.5", train=SCANS, test=SCANS),
        _row(
            "ModelNet40 to ScanObjectNN",
            "scanobjectnn-transfer",
            "31.1 32.0 36.8 - 40.5±1.4",
            test=SCANS_WITHOUT_BACKGROUND,
        ),
        _row(
            "ScanObjectNN to ModelNet40", "scanobjectnn", "50.9 47.4 54.7 - 57.9±2.1", train=SCANS
        ),
        note="The paper quotes all but SimpleView from other implementations, and its SimpleView "
        "had pre-activation blocks in this table.",
    ),
    "table7": _table(
        "SimpleView's ablations, on the validation set",
        (
            Cell("validation", name, _SIMPLEVIEW, paper, measure="validation")
            for name, paper in _ABLATIONS.items()
        ),
        note="The authors released no code for the variants; ours follow the paper's words.",
    ),
    "data-size": _table(
        "Five networks on a quarter, a half and all of the training set",
        _row("25%", _SIMPLEVIEW.changed(subset=25), "86.3±0.4 89.6±0.4 89.1±0.2 88.2±0.4 89.7±0.3"),
        _row("50%", _SIMPLEVIEW.changed(subset=50), "88.2±0.3 91.5±0.2 91.0±0.3 90.4±0.4 92.1±0.3"),
        _row("100%", _SIMPLEVIEW, "89.2±0.9 92.7±0.1 92.3±0.3 91.7±0.3 93.0±0.4"),
    ),
}


def require_experiment(name: str) -> Experiment:
    if name not in EXPERIMENTS:
        raise BadInput(f"the experiment '{name}' is not one of {', '.join(EXPERIMENTS)}")
    return EXPERIMENTS[name]
