"""Maximum-entropy inverse reinforcement learning on road networks: arrays in, arrays out."""
