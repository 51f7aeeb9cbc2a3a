# Fitzpatrick17k (Groh et al., 2021) with SkinCon's 48 concepts (Daneshjou et al., 2022).
# Put this beside both tables and a folder images/ of files named by their md5hash.
table: annotations_fitzpatrick17k.csv
join:
  - {table: fitzpatrick17k.csv, key: "{md5hash}.jpg", matches: ImageID}
where: {Do not consider this image: 0}
image: "images/{ImageID}"
target: {column: three_partition_label, values: {malignant: malignant}, other: not malignant}
nuisances:
  fitzpatrick_scale: {kind: categorical, unknown: [-1]}
ignore: [fitzpatrick_centaur, label, nine_partition_label, qc, url, url_alphanum]
