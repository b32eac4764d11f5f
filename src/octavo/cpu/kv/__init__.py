"""Pages of keys and values: their layouts, the batches that name them, and writing, copying and quantising them."""
