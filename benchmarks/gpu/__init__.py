"""The GPU checks and the GPU benchmark. They need torch, torchvision, Pillow, transformers and PEFT, and no download."""
