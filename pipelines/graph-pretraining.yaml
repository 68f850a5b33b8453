# Learns from graphs without their labels. Then add model.init_from=runs/graph-pretraining to another graph recipe.
#   raytune-vlm train pipelines/graph-pretraining.yaml \
#     data.train.0.path=SET data.validation.0.path=SET
task: graph
model:
  name: tiny # 128 wide and 2 layers; halved here, so that a CPU trains it in a minute or two
  hidden_size: 64
  heads: 4
  intermediate_size: 128
  aggregation: sum
  initializer_range: 0.1 # a narrow model learns much faster from larger weights
graph:
  objective: masked # or next_token
  mask_ratio: 0.3
  indices: ordered # on a small set, numbering from a random start is only noise
data:
  train: [{path: data/ogbg_molbace, format: ogb, split: train}]
  validation: [{path: data/ogbg_molbace, format: ogb, split: validation}]
train:
  epochs: 30
  global_batch_size: 32
  lr: 3e-3
  schedule: cosine
  warmup_ratio: 0.1
eval: {every: 380} # steps: 10 epochs of ogbg-molbace
scale: {micro_batch_tokens: 1024} # remove it on a GPU
