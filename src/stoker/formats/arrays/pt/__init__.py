"""Files from `torch.save`, whose pickles are read as plain data and never run."""
