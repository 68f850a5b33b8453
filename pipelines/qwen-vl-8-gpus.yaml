# LoRA on Qwen3-VL-8B, on one node of 8 GPUs, with everything on S3. Put in your bucket, and then:
#   raytune-vlm kuberay pipelines/qwen-vl-8-gpus.yaml --image my-images/raytune-vlm:gpu | kubectl apply -f -
task: chat
model:
  name: Qwen/Qwen3-VL-8B-Instruct # or a copy of it on S3
  processor: {min_pixels: 65536, max_pixels: 1048576} # 64 to 1,024 tokens of 32 x 32 pixels
lora: {rank: 32, alpha: 64}
data:
  train:
    # [{"image": "cat.jpg", "conversations": [{"from": "human", "value": "<image>\nWhat is this?"},
    #                                         {"from": "gpt", "value": "A cat."}]}]
    - {path: s3://my-bucket/data/train.json, format: llava, images: s3://my-bucket/data/images}
  validation: [{path: s3://my-bucket/data/validation.json, format: llava, images: s3://my-bucket/data/images}]
  cache: s3://my-bucket/cache # image features take 32 KB a token, so up to 34 MB an image
train:
  epochs: 2
  global_batch_size: 64 # samples, so 8 for each GPU
  lr: 1e-4
  checkpoint_every: 100 # the most steps that a lost pod costs
eval: {max_new_tokens: 128, max_samples: 1000}
scale: {workers: 8, device: gpu, zero: 2} # on 24 GB cards add gradient_checkpointing: true
output: s3://my-bucket/runs/qwen-vl
