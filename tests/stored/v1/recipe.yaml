model:
  name: ./model
lora:
  rank: 2
  alpha: 4
data:
  train:
  - path: chats.jsonl
    format: messages
  validation_share: 0.25
  cache: cache
train:
  epochs: 2
  global_batch_size: 4
  lr: 0.005
  eps: 0.0001
eval:
  max_new_tokens: 2
output: run
