# Pre-trains on any molecules, by regressing numbers that RDKit computes from their structure. It reads no labels.
# Leave out the molecules that you will test on. Then fine-tune from it:
#   raytune-vlm train pipelines/graph-descriptors.yaml \
#     data.train.0.path=molecules.csv data.validation.0.path=molecules.csv
#   raytune-vlm train pipelines/graph-regression.yaml model.init_from=runs/graph-descriptors \
#     data.train.0.path=SET data.validation.0.path=SET data.test.0.path=SET
task: graph
model:
  name: tiny # 128 wide; halved here, as in the recipes that start from this one
  hidden_size: 64
  layers: 3
  heads: 4
  intermediate_size: 128
  aggregation: sum
  initializer_range: 0.1 # a narrow model learns much faster from larger weights
  pooling: mean
graph:
  objective: regression
  descriptors: [MolLogP, MolMR, MolWt, TPSA, LabuteASA, FractionCSP3, RingCount, NumA*, NumH*, NumRot*, S*_VSA*]
  split_by: random
  split_shares: [0.98, 0.02, 0]
  indices: ordered # on a small set, numbering from a random start is only noise
data:
  train: [{path: data/molecules.csv, format: smiles, split: train}]
  validation: [{path: data/molecules.csv, format: smiles, split: validation}]
train:
  epochs: 12
  global_batch_size: 32
  lr: 3e-3
  schedule: cosine
  warmup_ratio: 0.05
eval: {every: 1000}
scale: {micro_batch_tokens: 1024} # remove it on a GPU
