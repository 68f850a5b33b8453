task: graph
model: {name: tiny, hidden_size: 64, layers: 4, heads: 4, intermediate_size: 128, pooling: mean}
graph: {objective: classification, walks: 4}
data:
  train: [{path: data/ogbg_molbace, format: ogb, split: train}]
  validation: [{path: data/ogbg_molbace, format: ogb, split: validation}]
  test: [{path: data/ogbg_molbace, format: ogb, split: test}]
train: {epochs: 30, global_batch_size: 32, lr: 2e-3, schedule: cosine, warmup_ratio: 0.1, ema: 0.99}
