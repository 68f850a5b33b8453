# A trained Cream hands what it read to a language model, which answers.
#   raytune-vlm train pipelines/document-cream-llm.yaml model.name=runs/document-cream/model \
#     data.train.0.path=forms data.validation.0.path=forms
task: document
model:
  name: ../runs/document-cream/model # or a BART, with `vision` as in document-cream.yaml
  llm: HuggingFaceTB/SmolLM2-135M-Instruct # any causal language model; its own weights stay frozen
  queries: 32 # the vectors that stand for a page and a question; the paper has 224
  # Both encoders are frozen, so each page goes through them once. The decoder, queries and projector train.
  parts: {vision: frozen, aux_embeddings: frozen, aux_layers: frozen}
lora: {rank: 16, alpha: 32, dropout: 0.05} # on the language model; rank 0 leaves it as it is
document:
  repetition_penalty: 1 # the default of 1.5 holds back repeated digits too
  query_loss: 1 # the queries learn sooner to carry the answer; the paper has no such loss
data:
  train:
    - {path: data/forms, split: train, format: cream, tasks: {qa: 4, caption: 1}}
  validation:
    - {path: data/forms, split: validation, format: cream}
train:
  epochs: 10
  global_batch_size: 16
  lr: 1e-4
  schedule: cosine
  best_metric: anls
eval: {max_new_tokens: 64}
