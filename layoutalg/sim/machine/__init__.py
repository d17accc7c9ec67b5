"""The simulated GPU: what each instruction does, and when it is legal. The two front ends only decode for it."""
