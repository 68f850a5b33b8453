# Predicts the links of one large graph: a folder or zip with Cora's two files, or with edges.csv.
#   raytune-vlm train pipelines/graph-links.yaml \
#     data.train.0.path=cora data.validation.0.path=cora data.test.0.path=cora
task: graph
model:
  name: tiny # 128 wide and 2 layers; halved here, so that a CPU trains it in a minute or two
  hidden_size: 64
  heads: 4
  intermediate_size: 128
  aggregation: sum
  initializer_range: 0.1 # a narrow model learns much faster from larger weights
graph:
  level: edge
  neighbours: [[1, 8]] # depth and fan-out around both ends
  negatives: 1 # for each edge, drawn anew at every visit
  split_shares: [0.85, 0.05, 0.1]
  indices: ordered # on a small set, numbering from a random start is only noise
  walks: 4
data:
  train: [{path: data/cora, format: edge_list, split: train, directed: false}]
  validation: [{path: data/cora, format: edge_list, split: validation, directed: false}]
  test: [{path: data/cora, format: edge_list, split: test, directed: false}]
train:
  epochs: 3
  global_batch_size: 64
  lr: 3e-3
  schedule: cosine
  warmup_ratio: 0.1
  best_metric: roc_auc
