task: graph
model:
  name: tiny
  revision: null
  processor: {}
  trust_remote_code: false
  attention: auto
  quantization: null
  double_quantization: true
  parts: {}
  freeze_layers: 0
  init_from: null
  backbone: null
  hidden_size: 8
  layers: 1
  heads: 2
  intermediate_size: 8
  activation: null
  aggregation: null
  layer_scale: null
  initializer_range: 0.3
  causal: null
  attention_dropout: 0.0
  embed_dropout: 0.0
  float_dropout: 0.0
  mlp_dropout: 0.0
  path_dropout: 0.0
  head_layers: []
  head_dropout: 0.0
  pooling: last
lora:
  rank: 0
  alpha: 16.0
  dropout: 0.0
  targets: null
  regex: null
  exclude: []
  last: null
data:
  train:
  - repeat: 1
    weight: null
    path: ../ring
    format: edge_list
    name: null
    images: null
    split: train
    fields: {}
    directed: null
    scheme: null
    table: null
  validation:
  - repeat: 1
    weight: null
    path: ../ring
    format: edge_list
    name: null
    images: null
    split: validation
    fields: {}
    directed: null
    scheme: null
    table: null
  test: []
  validation_share: 0.0
  split_seed: 0
  max_rejected: 0.01
  cache: ../cache
train:
  epochs: 1
  max_steps: 6
  epoch_samples: null
  replacement: false
  global_batch_size: 6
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
  every: 6
  before: true
  plain: null
  generate: true
  max_new_tokens: 128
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
output: ../links
graph:
  objective: classification
  level: edge
  loss: auto
  task_ratio: 1.0
  labels: []
  node_attributes: []
  edge_attributes: []
  node_floats: []
  edge_floats: []
  use_floats: true
  split_by: auto
  split_shares:
  - 0.8
  - 0.1
  - 0.1
  split_seed: 42
  tokens: stacked
  indices: cyclic
  scope: 16
  scope_base: null
  placement: first
  shuffle_attributes: false
  ignored_value: null
  omit_two_way: true
  digits: 4
  shared_vocabulary: false
  max_length: 1024
  walks: 1
  neighbours:
  - - 1
    - 3
  identity_block: null
  identity_group: null
  negatives: 1
  negative_sampling: global
  frequency_weights: false
  mask_ratio: power
  mask_power: 1.0
  mask_shares:
  - 0.8
  - 0.0
  - 0.2
