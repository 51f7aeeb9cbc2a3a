# CEBaB 1.1, from its unpacked folder. In a concept, "unknown" is a value: the review doesn't say.
table: {train: train_inclusive.json, val: dev.json, test: test.json}
text: description
group: original_id  # Edits of one review.
target: {column: review_majority, unknown: [no majority], other: drop}
concepts:
  food: {column: food_aspect_majority, unknown: [no majority]}
  ambiance: {column: ambiance_aspect_majority, unknown: [no majority]}
  service: {column: service_aspect_majority, unknown: [no majority]}
  noise: {column: noise_aspect_majority, unknown: [no majority]}
