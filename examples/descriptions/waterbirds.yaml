# Waterbirds (Sagawa, Koh, Hashimoto and Liang, 2020). Put this in waterbird_complete95_forest2water2/.
# It has no concepts of its own. Its birds are CUB's, so put CUB's image_class_labels.txt beside it, and a table of
# the concepts that you want for each species.
table: metadata.csv
join:
  - {table: image_class_labels.txt, columns: [img_id, species], key: img_id}
  - {table: species_concepts.csv, key: species}  # A row a species, and a column a concept.
split: {column: split, values: {0: train, 1: val, 2: test}}
image: "{img_filename}"
target: {column: y, values: {0: landbird, 1: waterbird}}
nuisances:
  place: {values: {0: land, 1: water}}
ignore: [place_filename]
