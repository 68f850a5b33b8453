# Classifies the graphs of an OGB set, with one label or many.
# These settings were chosen on ogbg-molbace's validation split.
#   raytune-vlm train pipelines/graph-classification.yaml \
#     data.train.0.path=SET data.validation.0.path=SET data.test.0.path=SET
task: graph
model:
  name: tiny # 128 wide and 2 layers; halved here, so that a CPU trains it in a minute or two
  hidden_size: 64
  heads: 4
  intermediate_size: 128
  aggregation: sum
  initializer_range: 0.2 # a narrow model learns much faster from larger weights
  pooling: mean
graph:
  objective: classification
  indices: ordered # on a small set, numbering from a random start is only noise
  walks: 8 # averaged in evaluation
data:
  train: [{path: data/ogbg_molbace, format: ogb, split: train}]
  validation: [{path: data/ogbg_molbace, format: ogb, split: validation}]
  test: [{path: data/ogbg_molbace, format: ogb, split: test}]
train:
  epochs: 30
  global_batch_size: 32
  lr: 3e-3
  schedule: cosine
  warmup_ratio: 0.1
  weight_decay: 0.3
  ema: 0.99
  best_metric: roc_auc
eval: {every: 228} # steps: 6 epochs of ogbg-molbace
scale: {micro_batch_tokens: 1024} # remove it on a GPU
tune: # for `raytune-vlm tune`, with data.test=[] so that no trial sees the test
  metric: roc_auc
  search: grid
  scheduler: none
  space:
    model.initializer_range: {grid: [0.1, 0.2]}
    train.weight_decay: {grid: [0, 0.3]}
