"""The transform step: kernels for the parts of a transform that are known, Python for the rest."""
