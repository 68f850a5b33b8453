task: graph
model: {name: tiny, hidden_size: 64, layers: 2, heads: 4, intermediate_size: 128, float_dropout: 0.5}
graph: {level: node, neighbours: [[1, 8]], walks: 2, scope: 64, split_shares: [0.6, 0.2, 0.2]}
data:
  train: [{path: data/cora, format: edge_list, split: train}]
  validation: [{path: data/cora, format: edge_list, split: validation}]
  test: [{path: data/cora, format: edge_list, split: test}]
train: {epochs: 6, global_batch_size: 32, lr: 1e-3, schedule: cosine, warmup_ratio: 0.1}
