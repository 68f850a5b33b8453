# Teaches a model the next action of a task, at ShowUI's image sizes for navigation and its settings for grounding.
#   raytune-vlm train pipelines/gui-navigation.yaml data.train.0.path=AITW/metadata/hf_train.json \
#     data.validation.0.path=AITW/metadata/hf_val.json
task: gui
model:
  name: showlab/ShowUI-2B
  processor: {min_pixels: 1053696, max_pixels: 1317120} # 1,344 to 1,680 tokens of 28 x 28 pixels
lora: {rank: 32, alpha: 64, dropout: 0.05}
data: # or mind2web, miniwob, guiact, or `steps` for your own episodes
  train: [{path: data/AITW/metadata/hf_train.json, format: aitw}]
  validation: [{path: data/AITW/metadata/hf_val.json, format: aitw}]
gui:
  coordinates: relative
  # prompts_from: model # the wording that this checkpoint knows, from its model card
  history: {steps: 4, mode: tttt} # vtvt shows each earlier step's screenshot too
  max_length: 8192 # past it, the oldest steps go first
train:
  epochs: 10
  global_batch_size: 8
  lr: 1e-4
  betas: [0.9, 0.95]
  warmup_steps: 100
  best_metric: aitw # `mind2web` for that set, and `action_accuracy` for any
eval: {max_new_tokens: 128}
scale: {workers: 1, gradient_checkpointing: true}
