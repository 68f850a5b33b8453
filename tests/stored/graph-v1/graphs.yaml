task: graph
model: {hidden_size: 8, layers: 1, heads: 2, intermediate_size: 8, initializer_range: 0.3}
train: {max_steps: 6, global_batch_size: 6, lr: 0.005, eps: 0.0001}
eval: {every: 6}
graph: {scope: 16, labels: kind, node_attributes: colour, node_floats: mass, edge_attributes: bond}
data:
  train:
  - {path: graphs.jsonl, format: node_link}
  validation_share: 0.25
  cache: cache
output: graphs
