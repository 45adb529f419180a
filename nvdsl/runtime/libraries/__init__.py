"""What is particular to NumPy, CuPy, torch and other array libraries."""
