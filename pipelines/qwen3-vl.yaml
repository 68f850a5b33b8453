# LoRA on Qwen3-VL, for conversations about images or videos. It wants a GPU. Point it at your data:
#   raytune-vlm train pipelines/qwen3-vl.yaml data.train.0.path=train.json data.train.0.images=images
task: chat
model:
  name: Qwen/Qwen3-VL-2B-Instruct # or the 4B, 8B or 32B; the 30B-A3B mixture wants scale.zero: 3 on several GPUs
  processor: {min_pixels: 65536, max_pixels: 1048576} # 64 to 1,024 tokens of 32 x 32 pixels
lora: {rank: 16, alpha: 32} # on the language model's linears; the vision tower stays frozen, so it runs once
# In a mixture, the experts get LoRA only by name: lora.targets: [q_proj, k_proj, v_proj, o_proj, experts]
data:
  train:
    # [{"image": "cat.jpg", "conversations": [{"from": "human", "value": "<image>\nWhat is this?"},
    #                                         {"from": "gpt", "value": "A cat."}]}]
    - {path: data/train.json, format: llava, images: data/images}
  validation_share: 0.1 # of the images, each with all its records
  # cache: /big/disk # the 2B's features take 16 KB a token, so up to 17 MB an image
train:
  epochs: 2
  global_batch_size: 16 # samples, however many workers there are
  lr: 1e-4
eval: {max_new_tokens: 64} # enough for your longest answer
scale: {workers: 1} # one a GPU; add gradient_checkpointing: true if memory is short
