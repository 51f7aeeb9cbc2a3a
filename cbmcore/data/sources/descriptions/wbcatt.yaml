# WBCAtt, from the folder with its three tables and PBC_dataset_normal_DIB.
table:
  train: pbc_attr_v1_train.csv
  val: pbc_attr_v1_val.csv
  test: pbc_attr_v1_test.csv
image: "{path}"
target: label
ignore: [img_name]
second_labelling: {table: pbc_attr_reannotations.csv, key: path}
conflicts: keep  # One image is there twice, under two classes.
