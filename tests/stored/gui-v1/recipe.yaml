task: gui
model:
  name: ./model
  init_from: adapter
lora:
  rank: 2
  alpha: 4
  targets:
  - q_proj
  - v_proj
data:
  train:
  - path: metadata/train.json
    format: showui
  - path: metadata/train.json
    format: showui
    turns: 3
  - path: steps.jsonl
    format: steps
    action_space: phone
  validation:
  - path: metadata/validation.json
    format: showui
  cache: cache
gui:
  tasks:
    text2point: 2
    bbox2text: 1
  crop:
  - 0.7
  - 1.3
  image_position: random
  history:
    mode: vtvt
  selection:
    ratio: 0.5
    layers: all
    pick: random
train:
  epochs: 1
  global_batch_size: 3
  lr: 0.005
  eps: 0.0001
eval:
  max_new_tokens: 2
output: run
