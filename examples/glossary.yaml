model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: [{path: data/glossary.csv, format: "my_package.glossary:read"}]
  validation_share: 0.25
train: {epochs: 2, global_batch_size: 4, lr: 1e-3}
eval: {max_new_tokens: 24}
