task: chat
model:
  name: ../model
  revision: null
  processor: {}
  trust_remote_code: false
  attention: auto
  quantization: null
  double_quantization: true
  parts: {}
  freeze_layers: 0
  init_from: null
lora:
  rank: 2
  alpha: 4.0
  dropout: 0.0
  targets: null
  regex: null
  exclude: []
  last: null
data:
  train:
  - repeat: 1
    weight: null
    path: ../chats.jsonl
    format: messages
    name: null
    images: null
    split: null
    fields: {}
    system: null
  validation: []
  test: []
  validation_share: 0.25
  split_seed: 0
  max_rejected: 0.01
  cache: ../cache
train:
  epochs: 2
  max_steps: null
  epoch_samples: null
  replacement: false
  global_batch_size: 4
  group_size: 8
  seed: 0
  lr: 0.005
  min_lr: 0.0
  schedule: linear
  warmup_steps: null
  warmup_ratio: 0.03
  optimizer: adamw
  betas:
  - 0.9
  - 0.999
  eps: 0.0001
  weight_decay: 0.0
  max_grad_norm: 1.0
  precision: auto
  ema: null
  phases: []
  checkpoint_every: 200
  best_metric: null
  keep_best: 1
  early_stopping: null
eval:
  every: null
  before: true
  generate: true
  max_new_tokens: 2
  max_samples: null
fast:
  features: auto
  shared_prefix: true
  packing: true
  label_logits: true
  fused_layers: true
  liger: false
  compile: false
scale:
  workers: 1
  device: auto
  cpus_per_worker: null
  zero: null
  offload_optimizer: false
  offload_parameters: false
  deepspeed: null
  micro_batch_tokens: null
  gradient_checkpointing: false
  loaders: null
  max_restarts: 3
tune:
  space: {}
  metric: loss
  search: random
  trials: null
  scheduler: asha
  grace: 1
  reduction: 2.0
  concurrency: null
  time_limit: null
  seed: 0
tracking:
  mlflow: true
  experiment: raytune_vlm
  name: null
  tensorboard: false
  wandb: false
output: ../run
chat:
  template: null
  max_length: 4096
  overlong: shorten
