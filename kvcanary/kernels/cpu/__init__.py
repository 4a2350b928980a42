"""What runs Triton kernels without a GPU. A worker on a GPU never imports it."""
