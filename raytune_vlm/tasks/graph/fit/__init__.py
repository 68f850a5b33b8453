"""The pass over the training shards that learns the vocabulary and the labels."""
