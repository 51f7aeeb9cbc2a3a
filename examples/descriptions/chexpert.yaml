# CheXpert (Irvin et al., 2019). Put this in the folder that holds CheXpert-v1.0-small/.
# The training labels are model-labelled, from reports: 1 is present, 0 absent, -1 uncertain, and a blank not mentioned.
table: {train: CheXpert-v1.0-small/train.csv, test: CheXpert-v1.0-small/valid.csv}
where: {Frontal/Lateral: Frontal}
image: "{Path}"
group: {column: Path, pattern: 'patient\d+'}
target: {column: No Finding, blank: finding, values: {1: no finding, 0: finding}}
concepts:
  Enlarged Cardiomediastinum: &finding {blank: 0, unknown: [-1]}
  Cardiomegaly: *finding
  Lung Opacity: *finding
  Lung Lesion: *finding
  Edema: *finding
  Consolidation: *finding
  Pneumonia: *finding
  Atelectasis: *finding
  Pneumothorax: *finding
  Pleural Effusion: *finding
  Pleural Other: *finding
  Fracture: *finding
  Support Devices: *finding
nuisances: [Sex]
