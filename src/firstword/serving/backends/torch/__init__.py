"""The backend for GPUs: PyTorch's matrix products between Triton kernels, replayed as graphs."""
