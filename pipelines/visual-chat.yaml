# LoRA on conversations about images. Point it at your data:
#   raytune-vlm train pipelines/visual-chat.yaml data.train.0.path=train.json data.train.0.images=images
task: chat
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct # or a Qwen2-VL, or a folder
  processor: {do_image_splitting: false} # one 512-pixel tile an image; remove it to read small print
lora: {rank: 8, alpha: 16} # on the language model's linears; the vision tower stays frozen, so it runs once
data:
  train:
    # [{"image": "cat.jpg", "conversations": [{"from": "human", "value": "<image>\nWhat is this?"},
    #                                         {"from": "gpt", "value": "A cat."}]}]
    - {path: data/train.json, format: llava, images: data/images}
  validation_share: 0.1 # of the images, each with all its records
train:
  epochs: 3
  global_batch_size: 16 # samples, however many workers there are
  lr: 5e-4
eval: {max_new_tokens: 32} # enough for your longest answer
scale: {workers: 1} # one a GPU; [min, max] follows a cluster
