# Derm7pt (Kawahara, Daneshvar, Argenziano and Hamarneh, 2018). Put this in release_v0/, beside meta/ and images/.
# Nevus against melanoma, with the seven-point checklist. Each criterion is 1 where the checklist gives it points.
table: meta/meta.csv
split:
  rows: {train: meta/train_indexes.csv, val: meta/valid_indexes.csv, test: meta/test_indexes.csv}
image: "images/{derm}"
target: {column: diagnosis, values: {"*nevus": nevus, "melanoma*": melanoma}, other: drop}
concepts:
  pigment_network: {values: {absent: 0, typical: 0, atypical: 1}}
  blue_whitish_veil: {values: {absent: 0, present: 1}}
  vascular_structures:
    values: {absent: 0, arborizing: 0, comma: 0, hairpin: 0, within regression: 0, wreath: 0, dotted: 1, linear irregular: 1}
  pigmentation: {values: {absent: 0, "* regular": 0, "* irregular": 1}}
  streaks: {values: {absent: 0, regular: 0, irregular: 1}}
  dots_and_globules: {values: {absent: 0, regular: 0, irregular: 1}}
  regression_structures: {values: {absent: 0, blue areas: 1, white areas: 1, combinations: 1}}
nuisances: [sex, location]
ignore: [case_id]
