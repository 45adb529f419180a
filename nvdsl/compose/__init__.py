"""Parts of kernels, built from the wrappers. A kernel calls them; they never call it back."""
