"""Sequence, tensor and expert parallelism for unmodified models. This says where to cut, and C++ does the exchanges."""
