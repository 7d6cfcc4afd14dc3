"""kernship's own decompositions and Triton kernels, for what Inductor lacks or gets wrong."""
