# LoRA on InternVL, for conversations about images. It wants a GPU. Point it at your data:
#   raytune-vlm train pipelines/internvl.yaml data.train.0.path=train.json data.train.0.images=images
task: chat
model:
  name: OpenGVLab/InternVL3-2B-hf # any checkpoint that was converted for transformers: its name ends in -hf
  processor: {max_patches: 6} # tiles of 448 pixels and 256 tokens, beside a thumbnail; 12 reads smaller print
lora: {rank: 16, alpha: 32} # on the language model's linears; the vision tower stays frozen, so it runs once
chat: {max_length: 4096} # an image is up to 1,794 tokens, so raise it for more than two in a sample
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
