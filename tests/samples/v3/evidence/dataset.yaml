table: table.csv
target: label
concepts: ["a::*", shape, size]
