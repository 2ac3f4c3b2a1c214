"""CPU kernels: Winograd convolution, oneDNN fusion and instance norm."""
