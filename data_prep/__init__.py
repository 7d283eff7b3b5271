"""Dataset readers, image loading, prepared stores, and atomic outputs."""
