# Teaches a model to find elements on a screenshot, with the settings that ShowUI documents for grounding.
#   raytune-vlm train pipelines/gui-grounding.yaml data.train.0.path=ShowUI-desktop/metadata/hf_train.json \
#     data.validation.0.path=ScreenSpot/metadata/hf_test_full.json
task: gui
model:
  name: Qwen/Qwen2-VL-2B-Instruct # or showlab/ShowUI-2B, with `prompts_from: model` under `gui`
  processor: {min_pixels: 200704, max_pixels: 1053696} # 256 to 1,344 tokens of 28 x 28 pixels
lora: {rank: 32, alpha: 64, dropout: 0.05}
data:
  train: # screenshots are in `images`, beside `metadata`; give each source a `weight` to mix several
    - {path: data/ShowUI-desktop/metadata/hf_train.json, format: showui, turns: 100}
  validation:
    - {path: data/ScreenSpot/metadata/hf_test_full.json, format: screenspot}
gui:
  coordinates: relative
  tasks: {text2point: 1}
  crop: [0.5, 1.5] # [1, 1] lets each screenshot be encoded only once
  vary_prompts: false
  max_length: 8192
  # selection: {ratio: 0.5, layers: alternate} # faster, and approximate
train:
  epochs: 10
  global_batch_size: 8
  lr: 1e-4
  betas: [0.9, 0.95]
  warmup_steps: 100
  best_metric: screenspot # to report ScreenSpot itself, choose on other data and move it to data.test
eval: {max_new_tokens: 32}
scale: {workers: 1, gradient_checkpointing: true}
