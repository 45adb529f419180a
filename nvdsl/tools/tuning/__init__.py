"""`nv.autotune`: which result applies (tuner), finding one (search, trials), and files (store)."""
