"""`transform`: torchvision's transforms, fused into one pass where all of them are known."""
