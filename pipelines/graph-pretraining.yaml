task: graph
model: {name: tiny, hidden_size: 64, layers: 4, heads: 4, intermediate_size: 128}
graph: {objective: masked}
data:
  train: [{path: data/molecules.csv, format: smiles}]
  validation_share: 0.05
train: {epochs: 10, global_batch_size: 32, lr: 2e-3, schedule: cosine, warmup_ratio: 0.1}
