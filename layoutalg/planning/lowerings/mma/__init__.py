"""The lowering of an `Mma` to `tcgen05.mma`."""
