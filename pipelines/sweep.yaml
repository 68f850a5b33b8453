# Searches the learning rate and LoRA's rank for a visual chat model.
#   raytune-vlm tune pipelines/sweep.yaml data.train.0.path=train.json data.train.0.images=images
task: chat
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor: {do_image_splitting: false}
data:
  train: [{path: data/train.json, format: llava, images: data/images}]
  validation_share: 0.2
train: {epochs: 2, global_batch_size: 16}
eval: {max_new_tokens: 32} # ASHA compares trials at each evaluation: every epoch, unless you set `every`
tune:
  metric: exact_match
  trials: 6
  scheduler: asha
  space:
    train.lr: {loguniform: [2e-5, 2e-3]}
    lora.rank: {choice: [4, 8, 16]}
