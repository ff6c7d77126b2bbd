"""The operations of torchvision's transforms, fused into one pass over a batch."""
