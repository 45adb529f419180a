"""`nv.autotune`: the search (tuner), trial runs on copies (trials), and the results (store)."""
