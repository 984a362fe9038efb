"""Ways to deal one data set out to clients."""
