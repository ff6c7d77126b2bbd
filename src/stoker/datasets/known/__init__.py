"""Reads the Datasets of PyTorch, torchvision and Hugging Face a batch at a time."""
