task: gui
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
  init_from: ../adapter
lora:
  rank: 2
  alpha: 4.0
  dropout: 0.0
  targets:
  - q_proj
  - v_proj
  regex: null
  exclude: []
  last: null
data:
  train:
  - repeat: 1
    weight: null
    path: ../metadata/train.json
    format: showui
    name: null
    images: null
    split: null
    fields: {}
    box: null
    units: null
    turns: 1
    task: null
    action_space: null
  - repeat: 1
    weight: null
    path: ../metadata/train.json
    format: showui
    name: null
    images: null
    split: null
    fields: {}
    box: null
    units: null
    turns: 3
    task: null
    action_space: null
  - repeat: 1
    weight: null
    path: ../steps.jsonl
    format: steps
    name: null
    images: null
    split: null
    fields: {}
    box: null
    units: null
    turns: 1
    task: null
    action_space: phone
  validation:
  - repeat: 1
    weight: null
    path: ../metadata/validation.json
    format: showui
    name: null
    images: null
    split: null
    fields: {}
    box: null
    units: null
    turns: 1
    task: null
    action_space: null
  test: []
  validation_share: 0.0
  split_seed: 0
  max_rejected: 0.01
  cache: ../cache
train:
  epochs: 1
  max_steps: null
  epoch_samples: null
  replacement: false
  global_batch_size: 3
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
  plain: null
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
output: .
gui:
  template: null
  max_length: 4096
  overlong: shorten
  coordinates: auto
  tasks:
    text2point: 2.0
    bbox2text: 1.0
  crop:
  - 0.7
  - 1.3
  image_position: random
  vary_prompts: true
  prompts:
    locate:
    - Find the element that I describe on this screenshot.
    - I will name something on the screen. Say where it is.
    - Locate the part of the interface that matches my description.
    - Where on this screen is the element described?
    - Look at the screenshot and point out the control that I ask for.
    - Give the place of the described item in this interface.
    - From my description, work out which element I mean and where it lies.
    - Show me where to find this on the screen.
    describe:
    - Describe the element at the place that I give on this screenshot.
    - I will give a place on the screen. Say what is there.
    - Name the part of the interface found at these coordinates.
    - What is on this screen at the given place?
    - Look at the screenshot and tell me which control these coordinates mark.
    - Give a short description of the item at this place in the interface.
    - From the coordinates, work out which element I mean and describe it.
    - Tell me what I would find here on the screen.
    point: A place is a point, [x, y]. {units}
    box: A place is a box, [left, top, right, bottom]. {units}
    relative: Coordinates run from 0 to 1.
    thousandths: Coordinates run from 0 to 1000.
    pixels: Coordinates count pixels.
    navigation: 'You operate a screen to carry out a task. These actions are open
      to you:

      {actions}

      Answer with the next action, written as {''action'': NAME, ''value'': text or
      None, ''position'': [x, y] or None}.{several} {units}

      Task: {task}

      '
    several: ' Separate several actions with commas.'
    action_spaces: {}
  history:
    steps: 4
    mode: vtvt
    supervised: false
  selection:
    ratio: 0.5
    layers: all
    threshold: 1.0
    pick: random
    components: graph
    in_evaluation: false
