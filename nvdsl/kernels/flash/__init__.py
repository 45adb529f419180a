"""`attention`: its arguments (api), its order of work (schedule), its softmax and its kernel."""
