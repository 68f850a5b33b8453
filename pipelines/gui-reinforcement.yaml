# A GUI agent in two phases: supervised tuning teaches it to write a click, and GRPO pays it for those that hit.
#   raytune-vlm train pipelines/gui-reinforcement.yaml data.train.0.path=ShowUI-desktop/metadata/hf_train.json \
#     data.validation.0.path=ScreenSpot/metadata/hf_test_full.json
# These settings are a starting point: they have not been tuned on this model.
task: gui
model:
  name: Qwen/Qwen2-VL-2B-Instruct
  processor: {min_pixels: 200704, max_pixels: 1053696} # 256 to 1,344 tokens of 28 x 28 pixels
lora: {rank: 32, alpha: 64}
data:
  train: # screenshots are in `images`, beside `metadata`; each is encoded once for both phases
    - {path: data/ShowUI-desktop/metadata/hf_train.json, format: showui}
  validation:
    - {path: data/ScreenSpot/metadata/hf_test_full.json, format: screenspot}
gui:
  image_position: first # so that a screenshot's elements, and all their rollouts, share one prefix
  vary_prompts: false
train:
  global_batch_size: 16 # prompts
  phases:
    - {epochs: 1, lr: 1e-4} # leave this phase out for a model that clicks already
    - max_steps: 500
      lr: 1e-5
      objective:
        name: grpo
        rewards: [click, distance] # `distance` ranks a group in which every click misses
        rollouts: 8
        max_new_tokens: 32
eval: {max_new_tokens: 32} # scored after each epoch and each phase, which shows what GRPO added
scale: {workers: 1, gradient_checkpointing: true}
