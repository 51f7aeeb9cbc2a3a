"""The built-in models, in the order of a table's rows, each with its colour. Their classes would need torch."""

# Okabe and Ito's palette, extended from Paul Tol's muted one. Both are made for colour-blind readers.
MODEL_COLOURS = {
    "vanilla": "#000000",
    "cbm": "#E69F00",
    "hard": "#999933",
    "cem": "#CC79A7",
    "ecbm": "#56B4E9",
    "arcbm": "#332288",
    "scbm": "#882255",
    "label_free": "#44AA99",
    "sparse": "#DDCC77",
    "hybrid": "#8C564B",
    "pcbm": "#7F7F7F",
    "pcbm_h": "#B0B0B0",
    "probcbm": "#17BECF",
    "intcem": "#B39DDB",
    "mixcem": "#EE3377",
    "minimal": "#009E73",
    "matryoshka": "#0072B2",
    "minimal_matryoshka": "#D55E00",
    "evidence": "#7B1FA2",
    "probe": "#444444",
}

UNSHUTTABLE_SIDE_CHANNELS = ("cem", "intcem", "mixcem", "ecbm", "hybrid", "pcbm_h")
"""Their heads read more than the concepts' values, by design."""
PUBLISHED_WITHOUT_CORRECTIONS = ("cbm", "matryoshka", "minimal")
"""By default their heads start at zero and see corrections in training, which their papers' don't."""
SMALL_NETWORKS = ("mlp", "small_cnn", "two_conv", "resnet20")
"""The built-in backbones, which have no pretrained weights."""
