task: graph
model: {name: tiny, hidden_size: 64, layers: 2, heads: 4, intermediate_size: 128, float_dropout: 0.2}
graph: {level: edge, neighbours: [[1, 8]], walks: 2, scope: 64, split_shares: [0.85, 0.05, 0.1]}
data:
  train: [{path: data/cora, format: edge_list, split: train, directed: false}]
  validation: [{path: data/cora, format: edge_list, split: validation, directed: false}]
  test: [{path: data/cora, format: edge_list, split: test, directed: false}]
train: {epochs: 3, global_batch_size: 64, lr: 1e-3, schedule: cosine, warmup_ratio: 0.1}
