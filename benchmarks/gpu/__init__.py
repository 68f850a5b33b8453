"""The GPU checks and benchmark. They need torch, torchvision, Pillow, transformers and PEFT, and no download."""
