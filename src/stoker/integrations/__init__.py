"""Makes the loader work under Lightning, Accelerate and the Hugging Face Trainer."""
