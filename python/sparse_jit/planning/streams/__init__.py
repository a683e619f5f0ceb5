"""Running a plan whose arrays have counted lengths, which XLA cannot size.

The runtime holds such arrays. Kernels and operations on indices take them whole, and XLA does the
rest of the work on them in loops over chunks. So time and memory follow the counts.
"""
