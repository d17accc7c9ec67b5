"""The lowering of a copy from shared memory to TMEM to `tcgen05.cp`."""
