# LoRA on Gemma 3, for conversations about images. It wants a GPU with bf16: in fp16 its activations overflow.
# The model is gated: accept its licence on the hub, and set HF_TOKEN. Then point the recipe at your data:
#   raytune-vlm train pipelines/gemma3.yaml data.train.0.path=train.json data.train.0.images=images
task: chat
model:
  name: google/gemma-3-4b-it # or the 12B or 27B; the 1B reads only text
  # An image is one square of 896 pixels and 256 tokens. To add up to four crops of a long one:
  # processor: {do_pan_and_scan: true}
lora: {rank: 16, alpha: 32} # on the language model's linears; the vision tower stays frozen, so it runs once
data:
  train:
    # [{"image": "cat.jpg", "conversations": [{"from": "human", "value": "<image>\nWhat is this?"},
    #                                         {"from": "gpt", "value": "A cat."}]}]
    - {path: data/train.json, format: llava, images: data/images}
  validation_share: 0.1 # of the images, each with all its records
train:
  epochs: 2
  global_batch_size: 16 # samples, however many workers there are
  lr: 1e-4
eval: {max_new_tokens: 64} # enough for your longest answer
scale: {workers: 1} # one a GPU; add gradient_checkpointing: true if memory is short
