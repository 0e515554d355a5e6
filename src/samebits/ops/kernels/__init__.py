"""The Triton kernels, each below the launcher that `ops.backend.with_kernel` names.

Tiles may follow the batch only where they split outputs. Whatever orders a sum is a constant, or follows the model's
widths and the chip. Upper-case arguments are compile-time constants.
"""
