"""The parts of bench/gpu-check. Only peer.py needs more than Python's own library."""
