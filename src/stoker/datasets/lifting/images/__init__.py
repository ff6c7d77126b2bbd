"""The images of a lifted function: Pillow's and torchvision's calls, on whole batches."""
