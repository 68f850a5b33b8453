# Predicts numbers for the graphs of an OGB set. These settings were chosen on ogbg-molesol's validation split.
#   raytune-vlm train pipelines/graph-regression.yaml \
#     data.train.0.path=SET data.validation.0.path=SET data.test.0.path=SET
task: graph
model:
  name: tiny # 128 wide and 2 layers; halved here, so that a CPU trains it in a minute or two
  hidden_size: 64
  heads: 4
  intermediate_size: 128
  aggregation: sum
  initializer_range: 0.1 # a narrow model learns much faster from larger weights
  pooling: mean
graph:
  objective: regression
  indices: ordered # on a small set, numbering from a random start is only noise
  walks: 8 # averaged in evaluation
data:
  train: [{path: data/ogbg_molesol, format: ogb, split: train}]
  validation: [{path: data/ogbg_molesol, format: ogb, split: validation}]
  test: [{path: data/ogbg_molesol, format: ogb, split: test}]
train:
  epochs: 40
  global_batch_size: 32
  lr: 2e-3
  schedule: cosine
  warmup_ratio: 0.1
  ema: 0.99
  best_metric: rmse
eval: {every: 290} # steps: 10 epochs of ogbg-molesol
scale: {micro_batch_tokens: 1024} # remove it on a GPU
tune: # for `raytune-vlm tune`, with data.test=[] so that no trial sees the test
  metric: rmse
  search: grid
  scheduler: none
  space:
    train.lr: {grid: [2e-3, 5e-3]}
