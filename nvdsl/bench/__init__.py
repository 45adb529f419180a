"""The benchmark suite: every library kernel beside its peers. It needs a GPU and torch."""
