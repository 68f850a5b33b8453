# Classifies the nodes of one large graph: a folder or zip with Cora's two files, or with nodes.csv and edges.csv.
#   raytune-vlm train pipelines/graph-nodes.yaml \
#     data.train.0.path=cora data.validation.0.path=cora data.test.0.path=cora
task: graph
model:
  name: tiny # 128 wide and 2 layers; halved here, so that a CPU trains it in a minute or two
  hidden_size: 64
  heads: 4
  intermediate_size: 128
  aggregation: sum
  initializer_range: 0.1 # a narrow model learns much faster from larger weights
  float_dropout: 0.5 # on the bag of words
  pooling: mean
graph:
  level: node
  neighbours: [[1, 8]] # depth and fan-out of a node's subgraph
  split_shares: [0.6, 0.2, 0.2]
  indices: ordered # on a small set, numbering from a random start is only noise
  walks: 4
data:
  train: [{path: data/cora, format: edge_list, split: train}]
  validation: [{path: data/cora, format: edge_list, split: validation}]
  test: [{path: data/cora, format: edge_list, split: test}]
train:
  epochs: 10
  global_batch_size: 32
  lr: 2e-3
  schedule: cosine
  warmup_ratio: 0.1
  best_metric: accuracy
eval: {every: 102} # steps: 2 epochs of Cora
