model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
objective:
  name: grpo
  max_new_tokens: 24
  rewards: [anls, {function: "my_package.rewards:names_the_term", weight: 0.5}]
data:
  train: [{path: data/glossary.csv, format: "my_package.glossary:read"}]
  validation_share: 0.25
train: {epochs: 2, global_batch_size: 4, lr: 1e-4}
eval: {max_new_tokens: 24}
